#include "checkpoint/files/safetensors.h"

#include <gmock/gmock.h>

#include <array>
#include <cstring>

#include "support/scratch.h"

namespace blockscale {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

std::string file_with(std::string_view header, std::string_view data) {
  std::string contents(8, '\0');
  const uint64_t length = header.size();
  std::memcpy(contents.data(), &length, sizeof(length));
  return contents.append(header).append(data);
}

std::string entry(std::string_view name, std::string_view dtype, std::string_view shape, std::string_view offsets) {
  return fmt::format(R"("{}":{{"dtype":"{}","shape":{},"data_offsets":{}}})", name, dtype, shape, offsets);
}

class Safetensors : public testing::Test {
 protected:
  std::string error_in(std::string_view contents) const {
    return error_from([&] { const SafetensorsFile file(scratch_.write("a", contents)); });
  }
  std::string error_in(const std::string& entries, size_t data_bytes) const {
    return error_in(file_with("{" + entries + "}", std::string(data_bytes, 'x')));
  }

  Scratch scratch_;
};

TEST_F(Safetensors, WritesEachTensorAlignedInAnyOrder) {
  const std::array specs{TensorSpec{"odd", "U8", {3}}, TensorSpec{"wide", "F32", {2}},
                         TensorSpec{"none", "F16", {0, 9}}};
  SafetensorsWriter writer(scratch_ / "a", specs, Json::Object{{"format", "pt"}});
  const std::array values{1.5F, -2.0F};
  writer.append(1, values.data(), 4);
  writer.append(0, "abc", 3);
  EXPECT_THAT(error_from([&] { writer.commit(); }), HasSubstr("4 bytes of a tensor are unwritten"));
  EXPECT_THAT(error_from([&] { writer.append(1, values.data(), 8); }), HasSubstr("more bytes than its shape"));
  writer.append(1, &values[1], 4);
  writer.commit();

  const SafetensorsFile file(scratch_ / "a");
  EXPECT_THAT(file.at("odd").bytes, ElementsAre('a', 'b', 'c'));
  EXPECT_THAT(file.at("wide").floats(), ElementsAre(1.5F, -2.0F));
  EXPECT_EQ(reinterpret_cast<uintptr_t>(file.at("wide").bytes.data()) % 8, 0);
  EXPECT_EQ(file.at("none").describe(), "F16 [0, 9]");
  EXPECT_EQ(file.metadata()["format"], Json("pt"));
}

TEST_F(Safetensors, WritesNoHeaderThatTheLibraryWouldRefuse) {
  std::vector<TensorSpec> tensors;
  for (int index = 0; index < 100; ++index) tensors.push_back({fmt::format("{:1000000}", index), "U8", {0}});
  EXPECT_THAT(error_from([&] { SafetensorsWriter(scratch_ / "out", tensors); }), HasSubstr("library reads 100000000"));
  EXPECT_EQ(scratch_.entries(), 0);
}

TEST_F(Safetensors, ReadsFloatsAtAnyAlignment) {
  for (size_t padding = 0; padding < 4; ++padding) {
    const std::string header = "{" + entry("b", "BF16", "[]", "[2,4]") + "," + entry("h", "F16", "[1]", "[0,2]") + "}";
    const SafetensorsFile file(scratch_.write("a", file_with(header + std::string(padding, ' '), "\x01\x3C\xC1\x3F")));
    EXPECT_THAT(file.at("h").floats(), ElementsAre(1 + 0x1p-10F));
    EXPECT_THAT(file.at("b").floats(), ElementsAre(1.5F + 0x1p-7F));
  }
}

TEST_F(Safetensors, RefusesEveryTruncation) {
  const std::string whole = file_with("{" + entry("t", "F32", "[2]", "[0,8]") + "}", "12345678");
  EXPECT_EQ(error_in(whole), "");
  for (size_t length = 1; length < whole.size(); ++length) {
    EXPECT_THAT(error_in(whole.substr(0, length)), HasSubstr("truncated")) << length;
  }
}

TEST_F(Safetensors, RefusesEntriesThatDisagree) {
  const std::string first = entry("s", "U8", "[4]", "[0,4]") + ",";
  EXPECT_THAT(error_in(first + entry("t", "U8", "[4]", "[3,7]"), 7), HasSubstr("'t' overlaps 's'"));
  EXPECT_THAT(error_in(first + entry("t", "U8", "[4]", "[6,10]"), 10), HasSubstr("'t' comes after 2 bytes"));
  EXPECT_THAT(error_in(first + entry("s", "U8", "[4]", "[4,8]"), 8), HasSubstr("'s' appears twice"));
  EXPECT_THAT(error_in(entry("t", "F32", "[2]", "[0,4]"), 4), HasSubstr("'t' has 4 bytes, but F32 [2] needs 8"));
  EXPECT_THAT(error_in(entry("t", "F4", "[3]", "[0,2]"), 2), HasSubstr("'t' is F4 [3], which is no whole number"));
  EXPECT_THAT(error_in(entry("t", "U8", "[4]", "[4,0]"), 4), HasSubstr("'t' has data_offsets [4, 0]"));
  EXPECT_THAT(error_in(entry("t", "U8", "[4]", "[0]"), 4), HasSubstr("'t' has data_offsets [0]"));
  EXPECT_THAT(error_in(entry("t", "U8", "[-2,-2]", "[0,4]"), 4), HasSubstr("'t' has -2 in its shape"));
  EXPECT_THAT(error_in(entry("t", "U8", "4", "[0,4]"), 4), HasSubstr("'t' has no list 'shape'"));
  EXPECT_THAT(error_in(R"("t":7)", 0), HasSubstr("'t' has no dtype"));
  EXPECT_THAT(error_in(file_with("[]", "")), HasSubstr("not a JSON object"));
}

TEST_F(Safetensors, RefusesSizesThatWouldWrap) {
  EXPECT_THAT(error_in(entry("t", "U8", "[4294967296,4294967296]", "[0,0]"), 0), HasSubstr("fits in 64 bits"));
  EXPECT_THAT(error_in(entry("t", "U8", "[0,4294967296,4294967296]", "[0,0]"), 0), HasSubstr("fits in 64 bits"));
  EXPECT_THAT(error_in(entry("t", "U8", "[1]", "[18446744073709551615,0]"), 1), HasSubstr("in its data_offsets"));
  EXPECT_THAT(error_in(std::string(8, '\xFF') + "{}"), HasSubstr("past the limit of 268435456"));
}

TEST_F(Safetensors, ReadsPast32BitOffsets) {
  const std::string header = "{" + entry("hole", "U8", "[5000000000]", "[0,5000000000]") + "," +
                             entry("t", "U8", "[2]", "[5000000000,5000000002]") + "}";
  const std::filesystem::path path = scratch_.write("a", file_with(header, ""));
  std::filesystem::resize_file(path, 8 + header.size() + 5'000'000'000);
  std::ofstream(path, std::ios::app) << "ok";
  const SafetensorsFile file(path);
  EXPECT_THAT(file.at("t").bytes, ElementsAre('o', 'k'));
}

}  // namespace
}  // namespace blockscale

#include "base/json.h"

#include <gmock/gmock.h>

#include <limits>

#include "support/scratch.h"

namespace blockscale {
namespace {

using namespace std::string_view_literals;
using testing::HasSubstr;

std::string error_in(std::string_view text) {
  return error_from([&] { Json::parse(text, "file"); });
}

TEST(Json, KeepsOrderTypesAndEveryDigit) {
  constexpr auto kText = R"({"z":[1,1.0,-9223372036854775808,0.1,1e-7,true,null],"a":{"":"\"\n"},"big":-Infinity})"sv;
  EXPECT_EQ(Json::parse(kText, "file").dump(), kText);
}

TEST(Json, ReadsAByteOrderMarkAndEscapes) {
  const Json json = Json::parse("\xEF\xBB\xBF{\r\n\"\\u00e9\\u0000\": 2}\r\n", "file");
  EXPECT_EQ(json["\xC3\xA9\0"sv].number(), 2);
  EXPECT_TRUE(json["absent"]["too"].is_null());
}

TEST(Json, AnIntegerPast63BitsDoesNotWrap) {
  const Json json = Json::parse("9223372036854775808", "file");
  EXPECT_EQ(json.integer(), nullptr);
  EXPECT_EQ(json.number(), 0x1p63);
}

TEST(Json, AReportIsStrictAndAConfigIsPythons) {
  const Json infinity = std::numeric_limits<double>::infinity();
  EXPECT_EQ(infinity.dump(Json::Style::kReport), "null\n");
  EXPECT_EQ(infinity.dump(Json::Style::kConfig), "Infinity\n");
}

TEST(Json, WritesOnlyUtf8) { EXPECT_EQ(Json("\xFF-\u00E9-\xE2-\xC3").dump(), "\"\uFFFD-\u00E9-\uFFFD-\uFFFD\""); }

TEST(Json, NestsToTheLimitAndNoFurther) {
  EXPECT_EQ(error_in(std::string(128, '[') + std::string(128, ']')), "");
  EXPECT_THAT(error_in(std::string(129, '[') + std::string(129, ']')), HasSubstr("past the limit of 128"));
}

TEST(Json, SaysWhereItIsBroken) {
  EXPECT_THAT(error_in("{\n  \"a\": x}"), HasSubstr("file: bad JSON at line 2, column 8"));
  EXPECT_THAT(error_in(R"({"a": 1, "b": {"a": 2}, "\u0061": 3})"), HasSubstr("'a' appears twice"));
  for (const auto text : {""sv, "{} {}"sv, "{}\0x"sv, "\"\xFF\""sv, "\"\xE2"sv, "[1,]"sv, "1e999"sv}) {
    EXPECT_THAT(error_in(text), HasSubstr("bad JSON")) << text;
  }
}

TEST(Json, NamesWhatPeopleWriteByHand) {
  EXPECT_THAT(error_in("{\"a\": 1,\r\n}"), HasSubstr("line 2, column 1: Remove the last comma"));
  EXPECT_THAT(error_in("[1, ]"), HasSubstr("last comma"));
  EXPECT_THAT(error_in("// note\n{}"), HasSubstr("no comments"));
  EXPECT_THAT(error_in("{\"a\": 1 # note\n}"), HasSubstr("no comments"));
  EXPECT_THAT(error_in("```json\n{}\n```"), HasSubstr("Markdown fence"));
  EXPECT_THAT(error_in("{'a': 1}"), HasSubstr("double quotes"));
  EXPECT_THAT(error_in("[True]"), HasSubstr("lower case"));
}

}  // namespace
}  // namespace blockscale

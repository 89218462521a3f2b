#include "base/atomic_file.h"

#include <gmock/gmock.h>

#include <array>

#include "support/scratch.h"

namespace blockscale {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

constexpr std::array<uint8_t, 3> kNew{'n', 'e', 'w'};

TEST(AtomicFile, ReplacesOnlyAtCommitAndKeepsThePermissions) {
  const Scratch scratch;
  fs::permissions(scratch.write("a", "old"), fs::perms::owner_read | fs::perms::owner_write);
  AtomicFile file(scratch / "a");
  file.write_at(0, kNew);
  EXPECT_EQ(scratch.read("a"), "old");
  file.commit();
  EXPECT_EQ(scratch.read("a"), "new");
  EXPECT_EQ(fs::status(scratch / "a").permissions(), fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_EQ(scratch.entries(), 1);
}

TEST(AtomicFile, LeavesNothingIfAbandoned) {
  const Scratch scratch;
  AtomicFile(scratch / "a").write_at(0, kNew);
  EXPECT_EQ(scratch.entries(), 0);
}

TEST(AtomicFile, KeepsALinkAndReplacesItsTarget) {
  const Scratch scratch;
  fs::create_symlink(scratch.write("target", "old"), scratch / "link");
  write_file(scratch / "link", "new");
  EXPECT_TRUE(fs::is_symlink(scratch / "link"));
  EXPECT_EQ(scratch.read("target"), "new");
}

TEST(AtomicFile, RefusesAFolder) {
  const Scratch scratch;
  EXPECT_THAT(error_from([&] { write_file(scratch / ".", "new"); }), HasSubstr("it is a folder"));
}

TEST(AtomicFolder, AppearsWholeOrNotAtAll) {
  const Scratch scratch;
  write_file(AtomicFolder(scratch / "model").staging() / "a", "new");
  EXPECT_EQ(scratch.entries(), 0);

  AtomicFolder folder(scratch / "model/");
  write_file(folder.staging() / "a", "new");
  EXPECT_FALSE(fs::exists(scratch / "model"));
  folder.commit();
  EXPECT_EQ(scratch.read("model/a"), "new");
}

TEST(AtomicFolder, HasOneWriterAtATime) {
  const Scratch scratch;
  AtomicFolder first(scratch / ".");
  EXPECT_THAT(error_from([&] { const AtomicFolder second(scratch / "."); }), HasSubstr("is not an empty folder"));
  write_file(first.staging() / "a", "new");
  first.commit();
  EXPECT_EQ(scratch.read("a"), "new");
  EXPECT_EQ(scratch.entries(), 1);
}

TEST(AtomicFolder, SparesFilesThatAppearInAFolderThatWasEmpty) {
  const Scratch scratch;
  AtomicFolder folder(scratch / ".");
  write_file(folder.staging() / "a", "new");
  scratch.write("a", "old");
  EXPECT_THAT(error_from([&] { folder.commit(); }), HasSubstr("is not an empty folder"));
  EXPECT_EQ(scratch.read("a"), "old");
}

TEST(AtomicFolder, SparesFilesThatAppearMeanwhile) {
  const Scratch scratch;
  AtomicFolder folder(scratch / "model");
  fs::create_directory(scratch / "model");
  scratch.write("model/a", "old");
  EXPECT_THAT(error_from([&] { folder.commit(); }), HasSubstr("cannot write"));
  EXPECT_EQ(scratch.read("model/a"), "old");
}

}  // namespace
}  // namespace blockscale

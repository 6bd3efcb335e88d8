// Usage: overrun arena|mapping OFFSET. Writes one byte at that offset into a piece of 100 bytes.
#include <cstdlib>
#include <string_view>

#include "memory.h"

int main(int, char** words) {
  splitserve::Arena arena;
  splitserve::Mapping mapping(100);
  arena.allocate<std::byte>(100);
  std::byte* piece = arena.allocate<std::byte>(100);
  arena.allocate<std::byte>(100);
  volatile std::byte* bytes = std::string_view(words[1]) == "arena" ? piece : mapping.data();
  bytes[std::atoi(words[2])] = std::byte{1};
}

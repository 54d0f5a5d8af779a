#pragma once

#include <string>
#include <string_view>

// An operator from outside ATen is vouched for if it does only what its schema says: it reads and writes its arguments,
// returns new tensors and draws no numbers. It is then a step of a plan, which may run it more often than eager would.
namespace respool {

// The name has its namespace, as in "mylib::scale".
bool is_vouched(std::string_view name);
void vouch_for(std::string name);

}  // namespace respool

#include <string>
#include "hundred.h"
int from_cuda();
extern "C" int answer() { return from_cuda() + std::stoi(HUNDRED); }

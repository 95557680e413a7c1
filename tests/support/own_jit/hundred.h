#define HUNDRED "100"

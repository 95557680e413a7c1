// The launcher classifies arguments and packs them for the driver. Every decision about which image may take them is
// made in Python, once for each class of arguments. It links neither torch nor libcuda.
#pragma once

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

// What Python lends the launcher: see module.c.
typedef struct {
  PyObject *launch_error, *driver_error;
  PyObject *describe, *current_stream, *current_device;
  PyObject *missing;  // stands for an argument that was not given
} Hooks;
extern Hooks hooks;

// system.c

void *system_open_driver(char *why_not, size_t size);
void *system_symbol(void *library, const char *name);
bool system_is_loaded(const char *name);

// driver.c

typedef struct {
  unsigned id, padding;
  union {
    char size[64];
    int flag;
    unsigned cluster[3];
    void *alignment;
  } value;
} LaunchAttribute;

typedef struct {
  unsigned grid[3], block[3], shared;
  void *stream;
  LaunchAttribute *attributes;
  unsigned attribute_count;
} LaunchConfig;

extern PyMethodDef driver_methods[];
int driver_launch(void *context, const LaunchConfig *config, void *function, void **parameters);
bool driver_move_tensor_map(void *context, void *map, uint64_t address);
void driver_raise(int status, const char *what);

// arguments.c

enum { MAX_LEAVES = 512, MAX_KEY = 16384, ANY_DEVICE = -1 };

typedef enum { LEAF_OTHER, LEAF_POINTER, LEAF_SIGNED, LEAF_UNSIGNED, LEAF_FLOAT, LEAF_BYTES } LeafKind;

typedef struct {
  LeafKind kind;
  union {
    uint64_t bits;
    int64_t integer;
    double real;
    const char *bytes;
  };
} Leaf;

// DLPack's DLTensor.
typedef struct {
  void *data;
  int32_t device_type, device_id, rank;
  uint32_t dtype;  // a byte for the kind, a byte for the bits, and two for the lanes
  int64_t *shape, *strides;
  uint64_t byte_offset;
} TensorView;

// One call's arguments: the values to pack, and a key that is equal for two calls only if the same image serves both.
typedef struct {
  Leaf leaves[MAX_LEAVES];
  char key[MAX_KEY];
  int leaf_count, key_size, device;
  const struct Exchange *exchange;
  PyObject *stream;  // the caller's choice, if it made one
} Arguments;

int arguments_init(void);
void arguments_start(Arguments *arguments);
int arguments_add(Arguments *arguments, PyObject *value);
int arguments_add_constant(Arguments *arguments, PyObject *value);
int arguments_add_option(Arguments *arguments, unsigned char slot, PyObject *value);
int arguments_put(Arguments *arguments, char tag, const void *bytes, size_t size);
bool arguments_view(Arguments *arguments, PyObject *value, TensorView *view);
int arguments_finish(Arguments *arguments);
int arguments_stream(const Arguments *arguments, int device, void **stream);

// plan.c

typedef struct {
  PyObject_HEAD
  void *context, *function;
  int device, dependent, cooperative;
  unsigned block[3], shared, ctas;
  PyObject *layout;  // bytes, one code for each leaf
  PyObject *names;   // tuple, one name for each leaf
  PyObject *config;  // dict, shown to grid functions
  PyObject *label;
  int hidden;  // trailing null pointers
} LaunchPlan;

extern PyType_Spec plan_spec;
extern PyObject *plan_type;
int plan_launch(LaunchPlan *plan, PyObject *grid, const Arguments *arguments);

// watch.c

typedef struct {
  enum { WATCH_ENTRY, WATCH_LENGTH, WATCH_CALL } kind;
  PyObject *scope, *name, *value;
  Py_ssize_t length, position;
} WatchRow;

// A list of rows, read once. The rows borrow from the list, which must only ever grow.
typedef struct {
  PyObject *list;
  WatchRow *rows;
  Py_ssize_t count;
} Watch;

PyObject *watch_unchanged(PyObject *module, PyObject *list);
int watch_holds(Watch *watch);

// dispatcher.c

extern PyType_Spec dispatcher_spec;
PyObject *shortcut_method(PyObject *module, PyObject *fallback);

// repeat.c

extern PyMethodDef repeat_methods[];

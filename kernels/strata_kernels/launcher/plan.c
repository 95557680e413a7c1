// A loaded function with its launch parameters, and the packing of leaves into its parameter list.
#include "launcher.h"

#include <math.h>

enum { COOPERATIVE = 2, CLUSTER_DIMENSION = 4, DEPENDENT_LAUNCH = 6, MAX_HIDDEN = 8, MAX_MAPS = 32 };

PyObject *plan_type;

// Rounds a double once, to nearest even, to fp16.
static uint16_t to_fp16(double value) {
  int mantissa_bits = 10, bias = 15, exponent;
  uint16_t sign = signbit(value) ? 0x8000 : 0, infinity = (2 * bias + 1) << mantissa_bits;
  if (isnan(value)) return infinity | 1 << (mantissa_bits - 1);
  if (isinf(value)) return sign | infinity;
  if (value == 0) return sign;
  frexp(value, &exponent);
  exponent = exponent - 1 < 1 - bias ? 1 - bias : exponent - 1;
  // The leading one carries into the exponent field, which also makes subnormals come out right.
  int64_t bits = ((int64_t)(exponent + bias - 1) << mantissa_bits) + llrint(ldexp(fabs(value), mantissa_bits - exponent));
  return sign | (bits < infinity ? bits : infinity);
}

static inline bool in_range(const Leaf *leaf, int64_t low, int64_t high) {
  return leaf->kind == LEAF_SIGNED && leaf->integer >= low && leaf->integer <= high;
}

// Little-endian, so that a narrower integer is the first bytes of its slot.
static inline bool pack(char code, const Leaf *leaf, uint64_t *slot) {
  *slot = leaf->bits;
  switch (code) {
    case 'P': return leaf->kind == LEAF_POINTER || in_range(leaf, 0, INT64_MAX);  // a handle takes addresses
    case 'i': return in_range(leaf, INT32_MIN, INT32_MAX);
    case 'q': return leaf->kind == LEAF_SIGNED;
    case '?': return in_range(leaf, 0, 1);
    case 'b': return in_range(leaf, INT8_MIN, INT8_MAX);
    case 'B': return in_range(leaf, 0, UINT8_MAX);
    case 'h': return in_range(leaf, INT16_MIN, INT16_MAX);
    case 'H': return in_range(leaf, 0, UINT16_MAX);
    case 'I': return in_range(leaf, 0, UINT32_MAX);
    case 'w': return leaf->kind == LEAF_SIGNED || leaf->kind == LEAF_UNSIGNED;  // it wraps around
    case 'Q': return leaf->kind == LEAF_UNSIGNED || in_range(leaf, 0, INT64_MAX);
  }
  double real;
  switch (leaf->kind) {
    case LEAF_FLOAT: real = leaf->real; break;
    case LEAF_SIGNED: real = leaf->integer; break;
    case LEAF_UNSIGNED: real = leaf->bits; break;
    default: return false;
  }
  float single = real;
  switch (code) {
    case 'f': memcpy(slot, &single, sizeof single); return true;
    case 'd': memcpy(slot, &real, sizeof real); return true;
    case 'e': *slot = to_fp16(real); return true;
    case 'E':  // Triton's launcher cuts a bf16 off, and does not round it
      memcpy(slot, &single, sizeof single);
      *slot = (uint32_t)*slot >> 16;
      return true;
  }
  return false;
}

static int refuse_grid(LaunchPlan *plan, PyObject *grid) {
  PyErr_Clear();
  PyErr_Format(hooks.launch_error,
               "%U: the grid is %R. Give 1 to 3 integers, none negative, and at most (2147483647, 65535, 65535).",
               plan->label, grid);
  return -1;
}

static inline int read_grid(LaunchPlan *plan, PyObject *grid, unsigned sizes[3]) {
  bool is_tuple = PyTuple_Check(grid);
  Py_ssize_t rank = is_tuple ? PyTuple_Size(grid) : PyList_Check(grid) ? PyList_Size(grid) : 0;
  if (rank < 1 || rank > 3) return refuse_grid(plan, grid);
  for (int i = 0; i < 3; i++) {
    long long size = i >= rank ? 1 : PyLong_AsLongLong(is_tuple ? PyTuple_GetItem(grid, i) : PyList_GetItem(grid, i));
    if (size < 0 || size > (i ? UINT16_MAX : INT32_MAX / plan->ctas)) return refuse_grid(plan, grid);
    sizes[i] = size;
  }
  return 0;
}

int plan_launch(LaunchPlan *plan, PyObject *grid, const Arguments *arguments) {
  LaunchAttribute attributes[3];
  LaunchConfig config = {.shared = plan->shared, .attributes = attributes};
  memcpy(config.block, plan->block, sizeof config.block);
  if (read_grid(plan, grid, config.grid)) return -1;
  if (PyBytes_Size(plan->layout) != arguments->leaf_count) {
    PyErr_Format(hooks.launch_error, "%U takes %zd values, and got %d.", plan->label, PyBytes_Size(plan->layout),
                 arguments->leaf_count);
    return -1;
  }

  const char *layout = PyBytes_AsString(plan->layout);
  uint64_t slots[MAX_LEAVES], null = 0;
  _Alignas(128) char maps[MAX_MAPS][128];
  void *parameters[MAX_LEAVES + MAX_HIDDEN];
  int count = 0, map_count = 0;
  for (int i = 0; i < arguments->leaf_count; i++) {
    const Leaf *leaf = &arguments->leaves[i];
    if (layout[i] == '-') continue;
    if (layout[i] == 'M' && leaf->kind == LEAF_BYTES && map_count < MAX_MAPS) {
      parameters[count++] = memcpy(maps[map_count++], leaf->bytes, sizeof maps[0]);
    } else if (pack(layout[i], leaf, &slots[i])) {
      parameters[count++] = &slots[i];
    } else {
      PyErr_Format(hooks.launch_error, "%U: the value of %U is out of its type's range. Build a wider variant.",
                   plan->label, PyTuple_GetItem(plan->names, i));
      return -1;
    }
  }
  for (int i = 0; i < plan->hidden; i++) parameters[count++] = &null;
  if (!config.grid[0] || !config.grid[1] || !config.grid[2]) return 0;

  if (plan->dependent) attributes[config.attribute_count++] = (LaunchAttribute){DEPENDENT_LAUNCH, .value.flag = 1};
  if (plan->cooperative) attributes[config.attribute_count++] = (LaunchAttribute){COOPERATIVE, .value.flag = 1};
  if (plan->ctas > 1) {
    config.grid[0] *= plan->ctas;
    attributes[config.attribute_count++] = (LaunchAttribute){CLUSTER_DIMENSION, .value.cluster = {plan->ctas, 1, 1}};
  }
  if (arguments_stream(arguments, plan->device, &config.stream)) return -1;

  int status;
  Py_BEGIN_ALLOW_THREADS  // a launch blocks when the GPU's queue is full
  status = driver_launch(plan->context, &config, plan->function, parameters);
  Py_END_ALLOW_THREADS
  if (!status) return 0;
  char what[256];
  snprintf(what, sizeof what, "launch %.200s", PyUnicode_AsUTF8AndSize(plan->label, NULL));
  driver_raise(status, what);
  return -1;
}

static PyObject *plan_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
  static char *keywords[] = {"label", "device", "context", "function", "threads", "shared", "ctas", "layout",
                             "names", "hidden", "config", "dependent", "cooperative", "threads_y", "threads_z", NULL};
  LaunchPlan given = {.block = {0, 1, 1}};
  if (!PyArg_ParseTupleAndKeywords(args, kwargs, "UiKKIIISO!iO!pp|II", keywords, &given.label, &given.device,
                                   &given.context, &given.function, &given.block[0], &given.shared, &given.ctas,
                                   &given.layout, &PyTuple_Type, &given.names, &given.hidden, &PyDict_Type,
                                   &given.config, &given.dependent, &given.cooperative, &given.block[1],
                                   &given.block[2]))
    return NULL;
  if (PyBytes_Size(given.layout) != PyTuple_Size(given.names) || given.hidden > MAX_HIDDEN || !given.ctas)
    return PyErr_Format(PyExc_ValueError, "The plan for %U is inconsistent.", given.label);
  LaunchPlan *plan = (LaunchPlan *)PyType_GenericAlloc(type, 0);
  if (!plan) return NULL;
  given.ob_base = plan->ob_base;
  *plan = given;
  Py_INCREF(plan->label);
  Py_INCREF(plan->layout);
  Py_INCREF(plan->names);
  Py_INCREF(plan->config);
  return (PyObject *)plan;
}

static void plan_dealloc(LaunchPlan *plan) {
  PyObject *type = (PyObject *)Py_TYPE((PyObject *)plan);
  Py_DECREF(plan->label);
  Py_DECREF(plan->layout);
  Py_DECREF(plan->names);
  Py_DECREF(plan->config);
  PyObject_Free(plan);
  Py_DECREF(type);
}

static PyObject *plan_launch_values(LaunchPlan *plan, PyObject *args) {
  PyObject *grid, *values;
  Arguments arguments;
  if (!PyArg_ParseTuple(args, "OO!", &grid, &PyTuple_Type, &values)) return NULL;
  arguments_start(&arguments);
  if (arguments_add(&arguments, values) || plan_launch(plan, grid, &arguments)) return NULL;
  return Py_NewRef(Py_None);
}

static PyObject *plan_config(LaunchPlan *plan, PyObject *unused) { return PyDict_Copy(plan->config); }

static PyMethodDef plan_methods[] = {{"launch", (PyCFunction)plan_launch_values, METH_VARARGS},
                                     {"config", (PyCFunction)plan_config, METH_NOARGS},
                                     {NULL}};
static PyType_Slot plan_slots[] = {
    {Py_tp_new, plan_new}, {Py_tp_dealloc, plan_dealloc}, {Py_tp_methods, plan_methods}, {0}};
PyType_Spec plan_spec = {"strata_kernels._launcher.LaunchPlan", sizeof(LaunchPlan), 0, Py_TPFLAGS_DEFAULT, plan_slots};

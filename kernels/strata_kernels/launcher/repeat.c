// Serves a call of an op from the recipe that Python made for an earlier call like it. ops/_repeating.py says what a
// recipe holds. Whatever is unusual about a call gives None, and Python then takes that call itself.
#include "launcher.h"

enum { MAX_TENSORS = 32, MAX_RECIPES = 8192 };
enum { PLANNER, RECIPES, TENSOR_TYPES, IS_GRAD_ENABLED };  // the items of a repeater's state
enum { ALLOCATIONS, APART, STEPS, RESULT };                // and of a recipe

typedef struct {
  int64_t leaf, tensor, offset;
} Patch;

// The tensors that were passed, and then those that were allocated.
typedef struct {
  PyObject *objects[MAX_TENSORS];
  uint64_t starts[MAX_TENSORS], ends[MAX_TENSORS];
  int count;
  bool tracks_gradients;
} Tensors;

static PyObject *requires_grad;

// All that an op's checks and choices may read of a tensor, but for how far it lies from the others.
static bool put_tensor(Arguments *key, Tensors *tensors, PyObject *tensor) {
  TensorView view;
  if (tensors->count == MAX_TENSORS || !arguments_view(key, tensor, &view) || (view.rank && !view.strides)) return false;
  if (tensors->tracks_gradients) {
    PyObject *answer = PyObject_GetAttr(tensor, requires_grad);
    Py_XDECREF(answer);
    if (answer != Py_False) return false;
  }
  uint64_t start = (uint64_t)view.data + view.byte_offset, elements = 1;
  for (int i = 0; elements && i < view.rank; i++)
    elements = view.shape[i] ? elements + (view.shape[i] - 1) * view.strides[i] : 0;
  int index = tensors->count++, twin = 0;
  tensors->objects[index] = tensor;
  tensors->starts[index] = start;
  tensors->ends[index] = start + elements * (((view.dtype >> 8 & 0xFF) * (view.dtype >> 16) + 7) / 8);
  while (tensors->starts[twin] != start) twin++;
  int32_t facts[] = {view.dtype, view.device_id, view.rank, start % 16, twin};
  size_t size = view.rank * sizeof *view.shape;
  return !arguments_put(key, 'T', facts, sizeof facts) &&
         (!size || (!arguments_put(key, 'x', view.shape, size) && !arguments_put(key, '/', view.strides, size)));
}

static bool put_plain(Arguments *key, PyObject *value) {
  bool is_plain = value == Py_None || PyLong_Check(value) || PyFloat_CheckExact(value) || PyUnicode_CheckExact(value);
  return is_plain && !arguments_add_constant(key, value);
}

static bool put_value(Arguments *key, Tensors *tensors, PyObject *types, PyObject *value) {
  for (Py_ssize_t i = 0; i < Py_SIZE(types); i++)
    if ((PyObject *)Py_TYPE(value) == PyTuple_GetItem(types, i)) return put_tensor(key, tensors, value);
  bool is_tuple = PyTuple_Check(value);
  if (!is_tuple && !PyList_CheckExact(value)) return put_plain(key, value);
  Py_ssize_t size = Py_SIZE(value);
  if (arguments_put(key, is_tuple ? '(' : '[', &size, sizeof size)) return false;
  for (Py_ssize_t i = 0; i < size; i++)
    if (!put_plain(key, is_tuple ? PyTuple_GetItem(value, i) : PyList_GetItem(value, i))) return false;
  return true;
}

static bool put_call(Arguments *key, Tensors *tensors, PyObject *state, PyObject *args, PyObject *kwargs) {
  PyObject *types = PyTuple_GetItem(state, TENSOR_TYPES), *name, *value;
  PyObject *is_enabled = PyObject_CallNoArgs(PyTuple_GetItem(state, IS_GRAD_ENABLED));
  if (!is_enabled) return false;
  tensors->tracks_gradients = is_enabled != Py_False;
  Py_DECREF(is_enabled);
  if (arguments_put(key, 'O', &state, sizeof state)) return false;
  for (Py_ssize_t i = 0; i < Py_SIZE(args); i++)
    if (!put_value(key, tensors, types, PyTuple_GetItem(args, i))) return false;
  for (Py_ssize_t position = 0; PyDict_Next(kwargs, &position, &name, &value);)
    if (arguments_put(key, '#', "", 0) || !put_plain(key, name) || !put_value(key, tensors, types, value)) return false;
  return tensors->count > 0;
}

static PyObject *find_recipe(PyObject *state, const Arguments *key, PyObject *args, PyObject *kwargs) {
  PyObject *recipes = PyTuple_GetItem(state, RECIPES), *bytes = PyBytes_FromStringAndSize(key->key, key->key_size);
  if (!bytes) return NULL;
  PyObject *recipe = Py_XNewRef(PyDict_GetItem(recipes, bytes));
  if (!recipe && (recipe = PyObject_CallFunctionObjArgs(PyTuple_GetItem(state, PLANNER), args, kwargs, NULL))) {
    if (PyDict_Size(recipes) >= MAX_RECIPES) PyDict_Clear(recipes);  // a growing cache of keys never repeats a shape
    if (PyDict_SetItem(recipes, bytes, recipe)) Py_CLEAR(recipe);
  }
  Py_DECREF(bytes);
  return recipe;
}

static bool are_apart(const Tensors *tensors, PyObject *pairs) {
  const char *indices = PyBytes_AsString(pairs);
  for (Py_ssize_t i = 0; i < Py_SIZE(pairs); i += 2) {
    int left = indices[i], right = indices[i + 1];
    if (tensors->starts[left] < tensors->ends[right] && tensors->starts[right] < tensors->ends[left]) return false;
  }
  return true;
}

static bool allocate(Arguments *arguments, Tensors *tensors, PyObject *allocations) {
  for (Py_ssize_t i = 0; i < Py_SIZE(allocations) && tensors->count < MAX_TENSORS; i++) {
    PyObject *call = PyTuple_GetItem(allocations, i);
    PyObject *tensor = PyObject_CallObject(PyTuple_GetItem(call, 0), PyTuple_GetItem(call, 1));
    TensorView view;
    if (!tensor) return false;
    if (!arguments_view(arguments, tensor, &view)) return Py_DECREF(tensor), false;
    tensors->objects[tensors->count] = tensor;
    tensors->starts[tensors->count++] = (uint64_t)view.data + view.byte_offset;
  }
  return tensors->count < MAX_TENSORS;
}

static bool launch_steps(Arguments *arguments, const Tensors *tensors, PyObject *steps) {
  for (Py_ssize_t i = 0; i < Py_SIZE(steps); i++) {
    PyObject *step = PyTuple_GetItem(steps, i), *leaves = PyTuple_GetItem(step, 2), *patches = PyTuple_GetItem(step, 3);
    memcpy(arguments->leaves, PyBytes_AsString(leaves), Py_SIZE(leaves));
    arguments->leaf_count = Py_SIZE(leaves) / sizeof(Leaf);
    const Patch *patch = (const Patch *)PyBytes_AsString(patches), *end = patch + Py_SIZE(patches) / sizeof(Patch);
    LaunchPlan *plan = (LaunchPlan *)PyTuple_GetItem(step, 0);
    _Alignas(128) char maps[MAX_TENSORS][128];
    for (int map_count = 0; patch < end; patch++) {
      Leaf *leaf = &arguments->leaves[patch->leaf];
      uint64_t address = tensors->starts[patch->tensor] + patch->offset;
      if (leaf->kind != LEAF_BYTES) {
        *leaf = (Leaf){LEAF_POINTER, .bits = address};
        continue;
      }
      char *map = maps[map_count++ % MAX_TENSORS];  // plan_launch refuses more
      leaf->bytes = memcpy(map, leaf->bytes, sizeof maps[0]);
      if (!driver_move_tensor_map(plan->context, map, address)) return false;
    }
    if (plan_launch(plan, PyTuple_GetItem(step, 1), arguments)) return false;
  }
  return true;
}

static PyObject *gather(const Tensors *tensors, PyObject *indices) {
  if (!PyTuple_CheckExact(indices)) return Py_NewRef(tensors->objects[PyLong_AsLong(indices)]);
  PyObject *tuple = PyTuple_New(Py_SIZE(indices));
  for (Py_ssize_t i = 0; tuple && i < Py_SIZE(indices); i++)
    PyTuple_SetItem(tuple, i, gather(tensors, PyTuple_GetItem(indices, i)));
  return tuple;
}

static PyObject *repeat(PyObject *state, PyObject *const *given, Py_ssize_t count) {
  if (count != 2 || !PyTuple_Check(given[0]) || !PyDict_Check(given[1])) return PyErr_BadArgument(), NULL;
  Arguments arguments;
  Tensors tensors;
  tensors.count = 0;
  arguments_start(&arguments);
  if (!put_call(&arguments, &tensors, state, given[0], given[1])) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
    return PyErr_Clear(), Py_NewRef(Py_None);
  }
  PyObject *recipe = find_recipe(state, &arguments, given[0], given[1]), *result = NULL;
  if (!recipe || recipe == Py_None) return recipe;
  int passed = tensors.count;
  if (are_apart(&tensors, PyTuple_GetItem(recipe, APART)) &&
      allocate(&arguments, &tensors, PyTuple_GetItem(recipe, ALLOCATIONS)) &&
      launch_steps(&arguments, &tensors, PyTuple_GetItem(recipe, STEPS)))
    result = gather(&tensors, PyTuple_GetItem(recipe, RESULT));
  while (tensors.count > passed) Py_DECREF(tensors.objects[--tensors.count]);
  Py_DECREF(recipe);
  return result || PyErr_Occurred() ? result : Py_NewRef(Py_None);
}

static PyObject *make_repeater(PyObject *module, PyObject *state) {
  static PyMethodDef method = {"repeat", (PyCFunction)(void *)repeat, METH_FASTCALL};
  PyObject *item;
  if (!PyArg_ParseTuple(state, "OO!O!O", &item, &PyDict_Type, &item, &PyTuple_Type, &item, &item)) return NULL;
  if (!requires_grad && !(requires_grad = PyUnicode_InternFromString("requires_grad"))) return NULL;
  return PyCFunction_NewEx(&method, Py_NewRef(state), NULL);  // never freed, since its address is in the keys
}

static PyObject *freeze(PyObject *module, PyObject *numbers) {
  Arguments arguments;
  arguments_start(&arguments);
  if (arguments_add(&arguments, numbers)) return NULL;
  return PyBytes_FromStringAndSize((const char *)arguments.leaves, arguments.leaf_count * sizeof(Leaf));
}

PyMethodDef repeat_methods[] = {{"repeater", make_repeater, METH_VARARGS}, {"freeze", freeze, METH_O}, {NULL}};

#include "launcher.h"

Hooks hooks;

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "strata_kernels._launcher", NULL, -1, driver_methods};

static PyMethodDef methods[] = {{"unchanged", watch_unchanged, METH_O}, {"shortcut_method", shortcut_method, METH_O}, {NULL}};

static PyObject *borrow(const char *module_name, const char *name) {
  PyObject *module = PyImport_ImportModule(module_name);
  PyObject *value = module ? PyObject_GetAttrString(module, name) : NULL;
  Py_XDECREF(module);
  return value;
}

PyMODINIT_FUNC PyInit__launcher(void) {
  if (!(hooks.launch_error = borrow("strata_kernels.errors", "LaunchError")) ||
      !(hooks.driver_error = borrow("strata_kernels.errors", "DriverError")) ||
      !(hooks.describe = borrow("strata_kernels.format.signature", "describe")) ||
      !(hooks.missing = borrow("strata_kernels.format.signature", "MISSING")) ||
      !(hooks.current_stream = borrow("strata_kernels.runtime.driver", "current_stream")) ||
      !(hooks.current_device = borrow("strata_kernels.runtime.driver", "device_ordinal")) || arguments_init())
    return NULL;
  PyObject *module = PyModule_Create(&definition);
  PyObject *dispatcher_type = module ? PyType_FromSpec(&dispatcher_spec) : NULL;
  plan_type = dispatcher_type ? PyType_FromSpec(&plan_spec) : NULL;
  if (!plan_type || PyModule_AddFunctions(module, methods) || PyModule_AddFunctions(module, repeat_methods) ||
      PyModule_AddObjectRef(module, "LaunchPlan", plan_type) ||
      PyModule_AddObjectRef(module, "Dispatcher", dispatcher_type))
    Py_CLEAR(module);
  Py_XDECREF(dispatcher_type);
  return module;
}

"""The private functions of cloudpickle that `code.py` builds on."""

from cloudpickle import cloudpickle

is_importable = cloudpickle._should_pickle_by_reference
look_up = cloudpickle._lookup_module_and_qualname
reduce_class = cloudpickle._dynamic_class_reduce
class_state = cloudpickle._class_getstate
enum_state = cloudpickle._enum_getstate
set_class_state = cloudpickle._class_setstate

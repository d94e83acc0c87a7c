"""TensorFlow: what a module has learnt of the devices at its import is each job's own."""

OF_THE_MACHINE = r"tensorflow\.(config\.(experimental\.)?list_\w+_devices|test\.\w*gpu\w*)"

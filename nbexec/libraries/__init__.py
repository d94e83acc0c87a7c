"""What nbexec knows of users' libraries: one file or package for each, named as the library is imported.

A file is found by its name, so adding one needs no other change. It must not import its library at the top,
and is the one place that may use that library's private names. It defines any of these:

    ADAPTERS       an Adapter for each class name, or full dotted name; subclasses get the same
    SETTING        how to read the library's settings in the kernel and write them in a job
    NOT_CARRIED    a pattern for the full names of the module state that belongs to a process
    SCRATCH_NAMES  a pattern for the names that it puts among the user's globals, for its own process
    SELF_MADE      a pattern for the full names of its classes whose objects each process completes for itself
    REGISTRIES     by the name of a dict that mirrors compiled state: a function that adds an entry to both
    SWITCHES       a package whose modules are imported only to turn on parts of the library
    OF_THE_MACHINE a pattern for the full names of what tells of the machine: see `state/of_the_machine.py`
    REACHES_OTHERS_BY  its only ways into other libraries, so that most jobs need not be sent their state
    in_job(module) runs in each job once the library is imported
    before_code(module, options)  runs before each job's code, if the library is imported by then
    reduce_wrapper(function)      how to make again a function that one of its decorators has made, or None
    reduce_chosen_device(device)  how to choose again a torch.device that it has chosen here, or None

These tell who must wait. They are asked whether or not the library is imported, so they may not use it:

    CALLS                        patterns for the names of its calls, by effect: see `cells/analysis/rules.py`
    drawn_by_call(call)          yields the global generators that a `LibraryCall` may draw from
    drawn_by_use(cls, state)     the same for an object, once it is called, fitted or iterated over
    template_in(state)           an object in this state that is only copied, and so draws nothing itself
    WRAPS_SETTERS                true if its Python functions may set compiled state: see `state/hidden.py`
    HIDDEN_CALLS                 its methods that do, each as `package.method`. The name must be a setter's

These are for a job that has ranks, and run in each:

    in_rank(module, mentions)    once the library is imported. `mentions(text)` searches the job's code
    before_rank(module)          before the job's code, if the library is imported by then
    after_rank(module, folder, ending)  after it, with the rank's folder and the code's value or exception
"""

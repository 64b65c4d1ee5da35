import inspect

import inferq


def test_every_public_function_has_a_signature():
    """Notebooks and the task decorators of workflow tools read them."""
    exported = [getattr(inferq, name) for name in inferq.__all__]
    methods = [each for owner in filter(inspect.isclass, exported) for each in vars(owner).values()]
    signatures = {each: inspect.signature(each) for each in filter(inspect.isfunction, exported + methods)}
    assert list(signatures[inferq.load_run].parameters) == ["out"]

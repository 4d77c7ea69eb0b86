"""The real bindings, with doubles in place of the classes that would need a GPU."""

import types

from tests.doubles import builder, network, runtime
from tests.doubles.checked import VERSION, check_call, real


def make(name, spec):
    module = types.ModuleType(name)
    vars(module).update({k: v for k, v in vars(real).items() if not k.startswith("_")})
    module.__version__, module.__spec__ = VERSION, spec
    module.Builder, module.Runtime = builder.Builder, runtime.Runtime
    for kind in ("OnnxParser", "IConvolutionLayer", "IDeconvolutionLayer", "IMatrixMultiplyLayer"):
        setattr(module, kind, getattr(network, kind))

    def get_plugin_registry(*arguments):
        check_call(real.get_plugin_registry, "get_plugin_registry", arguments, {})
        return runtime.IPluginRegistry()

    module.get_plugin_registry = get_plugin_registry
    return module

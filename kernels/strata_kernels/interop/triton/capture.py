"""Describes a launch of a Triton kernel as a line of a recording."""

from dataclasses import replace
from typing import Any

from strata_kernels.format.entries import APART, OPTIONS, same
from strata_kernels.format.recording import Launch, RecordedConfig
from strata_kernels.format.signature import (
    Arguments,
    Constants,
    NotAValueError,
    canonical,
    encode_constant,
    passed_objects,
)
from strata_kernels.interop.triton.autotuners import look_at_config, pruned_configs, tuning_key
from strata_kernels.interop.triton.recipes import describe_recipes
from strata_kernels.interop.triton.settings import current_settings, goes_without_saying, split_settings
from strata_kernels.interop.triton.specialising import spec_for


def describe_launch(kernel: Any, bound: Arguments) -> Launch:
    """Raises NotAValueError, with the cause, for a launch that a build could not repeat."""
    function, made = describe_recipes(kernel, passed_objects(list(bound.values())))
    launch_options, settings = split_settings(kernel, bound, current_settings())
    resolved = launch_options._asdict()
    params = {param.name: param for param in kernel.params}
    bound = {name: value for name, value in bound.items() if name[0] != APART}
    bound |= {name: value for name, value in resolved.items() if name not in params}
    signature, constants, options = {}, {}, {}
    for name in [*params, *sorted(bound.keys() - params.keys())]:
        try:
            if name not in bound:
                raise NotAValueError("missing")
            if name not in params:
                if bound[name] is not None and not goes_without_saying(name, bound[name]):
                    options[name] = encode_constant(bound[name])
            elif params[name].is_constexpr:
                constants[name] = encode_constant(bound[name])
            else:
                signature[name] = spec_for(params[name], bound[name])
        except NotAValueError as error:
            raise NotAValueError(f"{name} is {error}") from None
    for name in filter(params.__contains__, resolved):
        if not same(resolved[name], constants.get(name, OPTIONS[name])):
            options[APART + name] = resolved[name]
    return Launch(function, signature, constants, (RecordedConfig(options),), settings, made=made)


def describe_autotuned(tuner: Any, args: tuple[Any, ...], kwargs: Arguments) -> Launch:
    configs = pruned_configs(tuner, args, kwargs)
    launches = [look_at_config(tuner, config, args, kwargs, describe_launch) for config in configs]
    first = launches[0]
    tuned = {name for config in configs for name in config.all_kwargs()}
    tuned |= {
        name for each in launches for name, value in each.constants.items() if not same(value, first.constants[name])
    }
    distinct = {}
    for launch in launches:
        values = {name: value for name, value in launch.constants.items() if name in tuned}
        types = {name: spec for name, spec in launch.signature.items() if spec != first.signature[name]}
        config = RecordedConfig(values | launch.configs[0].values, types)
        distinct[canonical(config.as_json())] = config
    return replace(
        first,
        constants={name: value for name, value in first.constants.items() if name not in tuned},
        configs=tuple(distinct.values()),
        key=tuning_key(tuner, args, kwargs),
        made={name: recipe for launch in launches for name, recipe in launch.made.items()},
    )


def describe_config(launch: Launch, tuner: Any, config: Any, args: tuple[Any, ...], kwargs: Arguments) -> Constants:
    """One of the autotuner's configs, as `launch` lists it."""
    alone = look_at_config(tuner, config, args, kwargs, describe_launch)
    return {name: value for name, value in alone.constants.items() if name not in launch.constants} | alone.configs[
        0
    ].values

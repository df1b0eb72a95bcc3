"""Takes a `paddle.amp.auto_cast` around the trainer's calls for the matching `amp`."""

from dataclasses import replace

from passes.errors import TranspileError
from passes.settings import AmpConfigs, Settings
from transpiler.bindings.precision import auto_cast_in_force, op_type


def taken_in(settings: Settings) -> Settings:
    if settings.amp or (configs := _configs_in_force()) is None:
        check_matches(settings, "parallelize")
        return settings
    return replace(settings, amp=True, amp_configs=configs)


def check_matches(settings: Settings, call: str) -> None:
    """The precision is compiled in, so a call cannot change it."""
    if (asked := _configs_in_force()) is None:
        return
    own = settings.amp_configs
    is_level = settings.amp_is_implied or own.use_pure_fp16 == asked.use_pure_fp16
    has_lists = {*asked.custom_black_list} <= {*map(op_type, own.custom_black_list)}
    if not (settings.amp and own.dtype == asked.dtype and is_level and has_lists):
        level = "O2" if own.use_pure_fp16 else "O1"
        found = f"amp is at level {level} in {own.dtype}" if settings.amp else "amp is off"
        raise TranspileError(
            f"{call} is inside a paddle.amp.auto_cast that asks for another precision than the "
            f"trainer has: {found}. Put the same auto_cast around parallelize and leave the "
            "option amp out, or leave auto_cast out."
        )


def _configs_in_force() -> AmpConfigs | None:
    if (asked := auto_cast_in_force()) is None:
        return None
    if asked.level not in ("O1", "O2"):
        raise TranspileError(f'auto_cast has level {asked.level}. Give it level="O1" or "O2".')
    # As in Paddle, a name that is no op's does nothing.
    white, black = ({*filter(None, map(op_type, each))} for each in (asked.white, asked.black))
    return AmpConfigs(
        custom_white_list=tuple(sorted(white - black)),
        custom_black_list=tuple(sorted(black)),
        use_pure_bf16=asked.dtype == "bfloat16",
        use_pure_fp16=asked.level == "O2",
    )

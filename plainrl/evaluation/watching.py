"""Show policies at play, in a video or a window."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym

from plainrl.envs.flat import FlatEnv
from plainrl.errors import UsageError, require, say


class Filmed(gym.Wrapper):
    """Hands over a frame after every reset and step, including those inside a chunk."""

    def __init__(self, env: gym.Env, add_frame: Callable[[Any], None]) -> None:
        super().__init__(env)
        self.add_frame = add_frame

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        result = self.env.reset(seed=seed, options=options)
        self.add_frame(self.env.render())
        return result

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict]:
        result = self.env.step(action)
        self.add_frame(self.env.render())
        return result


@contextmanager
def video_writer(path: Path, fps: float) -> Iterator[Callable[[Any], None]]:
    """Frames stream to the encoder, and the file appears only once it is whole."""
    import imageio.v2 as imageio

    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        partial = Path(folder, "video.mp4")
        with imageio.get_writer(partial, fps=fps, macro_block_size=2) as writer:  # H.264 needs even sides.
            yield writer.append_data  # type: ignore[attr-defined]
        partial.replace(path)
    say(f"Wrote {path}")


@contextmanager
def watched(open_env: Callable[[str], FlatEnv], name: str, video: Path | None) -> Iterator[FlatEnv]:
    """An environment whose every step goes into the video, or else into a window. `open_env` takes a render mode."""
    mode, option = ("rgb_array", "--video") if video else ("human", "--window")
    with ExitStack() as stack:
        try:
            env = stack.enter_context(open_env(mode))
            require(mode in env.metadata.get("render_modes", ()), f"it has no render mode {mode}")
            env.render()
        except Exception as error:  # Each renderer has errors of its own.
            remedy = f"Install its renderer (MuJoCo without a display needs MUJOCO_GL=egl or osmesa), or drop {option}."
            raise UsageError(f"cannot render {name} ({error}). {remedy}") from error
        if video:
            add_frame = stack.enter_context(video_writer(video, env.metadata.get("render_fps", 30)))
            env = FlatEnv(Filmed(env.env, add_frame))
        yield env

"""Exports a checkpoint to an ONNX file, and verifies the file."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import torch
from mmengine.config import Config

from ..checkpoint.selection import resolve_checkpoint
from ..data.files import list_files
from ..tasks.export import ExportNetwork, OutputMismatchError
from ..trained import load_trained
from ..utils.atomic import replace_atomically
from ..utils.errors import UsageError, format_count
from ..utils.output_policy import check_outputs
from ..version import __version__
from . import checks
from .graph import open_session, trace
from .int8 import quantize
from .network import Part, build_export_network, get_advice
from .preprocessing import Preprocessing

_HOLD_OUT_INTERVAL = 4  # one image in this many is excluded from calibration, and measures the agreement


def export_onnx(
    checkpoint: str,
    target: Path,
    *,
    config: Config | str | Path | None = None,
    part: Part | None = None,
    calibration_directory: Path | None = None,
    max_images: int = 200,
    min_agreement: float = 0.9,
    overwrite: bool = False,
    log: Callable[[str], object] = print,
) -> None:
    """Export `checkpoint` to `target`, which is replaced only after the new file passes verification.

    `checkpoint` may be a work directory. Without `part`, the whole model is exported.

    With `calibration_directory`, the graph is quantized to int8 using up to `max_images` of its images, and
    must agree with float32 by the fraction `min_agreement`.
    """
    if target.suffix != ".onnx" or target.is_dir():
        raise UsageError(f"The file to write must be named NAME.onnx, and not be a directory; got {target}")
    calibration_files, held_out_files = (
        _split_calibration_files(calibration_directory, max_images) if calibration_directory else ([], [])
    )
    checkpoint = resolve_checkpoint(checkpoint)
    config_files = [config] if isinstance(config, str | Path) else []
    check_outputs([target], [checkpoint, *config_files, *calibration_files, *held_out_files], overwrite)
    trained = load_trained(checkpoint, config, "cpu")
    network = build_export_network(trained, checkpoint, part).eval()
    preprocessing = Preprocessing(trained, checkpoint, is_padded=not network.pads_input)
    for file in calibration_files + held_out_files:
        preprocessing(file)  # fail on a corrupt image before the slow steps
    metadata = {
        "task": network.task,
        "precision": "int8" if calibration_directory else "float32",
        "preprocessing": preprocessing.description,
        "training_images": preprocessing.training_images,
        **network.get_metadata(trained),
        "mlt-mm": __version__,
    }
    with replace_atomically(target) as temporary:
        log(f"Exporting {checkpoint}: {network.task}")
        graph = _trace_network(network, preprocessing.channel_count, checkpoint)
        try:
            error, shapes = checks.verify_graph(graph, network, preprocessing.channel_count)
            shape_list = ", ".join(map(checks.format_shape, shapes))
            log(f"ONNX Runtime is within {error:.0e} of torch at {shape_list}")
            if calibration_directory:
                log(f"Calibrating on {format_count(len(calibration_files), 'image')}")
                float_session = open_session(graph.SerializeToString())
                graph = quantize(graph, map(preprocessing, calibration_files), network.list_float_weights())
                int8_session = open_session(graph.SerializeToString())
                checks.check_output_shapes(int8_session, float_session, network, shapes)
        except OutputMismatchError as mismatch:
            raise UsageError(f"{target} was not written: {mismatch}. {get_advice(network)}") from mismatch
        if calibration_directory:
            score = checks.compute_mean_agreement(
                int8_session, float_session, map(preprocessing, held_out_files), network
            )
            held_out_count = format_count(len(held_out_files), "other image")
            if score is None:
                summary = f"The model finds nothing in {held_out_count}, so the int8 agreement is unknown"
                remedy = ". Pass --int8 a directory of images with objects."
            else:
                summary = (
                    f"int8 agrees with float32 on {held_out_count}: {score:.1%} ({network.agreement_name})"
                )
                remedy = (
                    f", which is below {min_agreement:.1%}. Calibrate on more images than those from "
                    f"{calibration_directory}, omit --int8, or lower --min-agreement."
                )
            if not (score or 0) >= min_agreement:
                raise UsageError(f"{target} was not written. {summary}{remedy}")
            log(summary)
        _save_graph(graph, metadata, temporary)
    log(f"Wrote {target} ({target.stat().st_size / 1e6:.1f} MB)")


def _split_calibration_files(directory: Path, max_images: int) -> tuple[list[Path], list[Path]]:
    """Return the calibration files and the held-out files, sampled evenly from `directory`."""
    names = list_files(directory)
    if len(names) < _HOLD_OUT_INTERVAL:
        problem = f"has {format_count(len(names), 'image')}" if directory.is_dir() else "is not a directory"
        raise UsageError(
            f"{directory} {problem}. --int8 takes a directory with at least {_HOLD_OUT_INTERVAL} "
            "representative images; a few hundred is best."
        )
    count = min(max(max_images, _HOLD_OUT_INTERVAL), len(names))
    files = [directory / names[i * len(names) // count] for i in range(count)]
    return [file for i, file in enumerate(files) if i % _HOLD_OUT_INTERVAL], files[::_HOLD_OUT_INTERVAL]


def _trace_network(network: ExportNetwork, channel_count: int, source: str) -> onnx.ModelProto:
    example = torch.zeros(2, channel_count, 96, 160)
    try:
        with torch.no_grad():
            shapes = [output.shape for output in network(example)]
        output_axes = network.get_output_axes(len(shapes))
        graph = trace(network, example, output_axes)
    except Exception as error:  # heads and the exporter can raise any exception type
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(f"{source} cannot be exported ({cause}). {get_advice(network)}") from error
    # The exporter loses static sizes, for example at a Resize.
    for output, shape, axes in zip(graph.graph.output, shapes, output_axes.values(), strict=True):
        sizes = [axes.get(axis, size) for axis, size in enumerate(shape)]
        output.type.CopyFrom(onnx.helper.make_tensor_type_proto(output.type.tensor_type.elem_type, sizes))
    return graph


def _save_graph(graph: onnx.ModelProto, metadata: dict[str, Any], file: Path) -> None:
    onnx.helper.set_model_props(graph, {key: json.dumps(value) for key, value in metadata.items()})
    file.write_bytes(graph.SerializeToString())

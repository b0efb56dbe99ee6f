"""Writes blocks of every format beside this file, with the values that gguf and bitsandbytes decode them to.

Q1_0 and Q2_0 need a recent gguf: put the gguf-py of the folder that `llama_cpp_source` in .ci/common prints on PYTHONPATH.
"""

from pathlib import Path

import bitsandbytes.functional as bnb
import gguf
import numpy as np
import torch
from safetensors.torch import save_file

HERE = Path(__file__).parent
NAMES = "F32 F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS".split()
NAMES += "IQ3_S IQ3_XXS IQ2_S IQ2_XS IQ2_XXS IQ1_M IQ1_S MXFP4 NVFP4 TQ2_0 TQ1_0 Q2_0 Q1_0".split()
ROWS, COLUMNS = 2, 512

random = np.random.default_rng(0)
writer, values, parts = gguf.GGUFWriter(HERE / "formats.gguf", "none"), {}, {}
for name in NAMES:
    kind = gguf.GGMLQuantizationType[name]
    block_len, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    # Any bytes are a block. Those whose scales are small and finite are kept.
    blocks = random.integers(0, 256, (4 * COLUMNS * ROWS, block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.quants.dequantize(blocks, kind)).max(1)
    rows = blocks[(largest > 1e-12) & (largest < 4)][: ROWS * COLUMNS // block_len].reshape(ROWS, -1)
    if block_len == 1:
        rows = gguf.quants.quantize(random.normal(size=(ROWS, COLUMNS)).astype("f4"), kind).view(np.uint8)
    writer.add_tensor(name, rows, raw_dtype=kind)
    values[name] = torch.tensor(gguf.quants.dequantize(rows, kind))
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()

torch.manual_seed(0)
for name, dtype, block, nested in [
    ("NF4", torch.float32, 128, False),
    ("NF4_F16", torch.float16, 64, False),
    ("NF4_BF16", torch.bfloat16, 64, True),
]:
    weight = torch.randn(ROWS, COLUMNS, dtype=dtype)
    parts[name], state = bnb.quantize_4bit(weight, blocksize=block, quant_type="nf4", compress_statistics=nested)
    parts |= {f"{name}.{key}": value.clone() for key, value in state.as_dict(packed=True).items()}
    values[name] = bnb.dequantize_4bit(parts[name], state).float().reshape(ROWS, COLUMNS)
save_file(parts, HERE / "nf4.safetensors")
save_file(values, HERE / "formats_decoded.safetensors")

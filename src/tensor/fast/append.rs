//! Writing one token of each sequence into a KV cache, in place, at that sequence's own position.

use super::{HandWritten, Host, Launcher};
use crate::{Result, Tensor};

static APPEND: HandWritten = HandWritten {
    name: "append",
    shader: include_str!("../../../shaders/append.wgsl"),
    is_tiled: false,
    on_cpu: Some(on_cpu),
};

const THREADS: usize = 64;

/// `cache`, `[rows, heads, room, width]`, with `new`, `[rows, heads, 1, width]`, at `positions`, `[rows]`.
pub fn appended(cache: &Tensor, new: &Tensor, positions: &Tensor) -> Result<Tensor> {
    let [rows, heads, room, width] = cache.dims()?;
    if width.is_multiple_of(4) {
        let mut launcher = Launcher::new(&APPEND, cache.device());
        launcher.set("THREADS", THREADS).word("quads", new.len() / 4);
        launcher.word("row_quads", width / 4).word("heads", heads).word("room", room);
        launcher.read("token", &new.whole()?.in_buffer()?, 4).read("positions", &positions.in_buffer()?, 1);
        launcher.overwrite("cache", cache, 4)?.moves_only(2 * new.len() as u64 * new.dtype().bytes());
        if let Some(mut written) = launcher.run((new.len() / 4).div_ceil(THREADS))? {
            return Ok(written.remove(0));
        }
    }
    let places = Tensor::arange(0, room, 1, cache.device())?.unsqueeze(1)?;
    places.eq(positions.reshape([rows, 1, 1, 1]))?.where_cond(new, cache)
}

fn on_cpu(mut host: Host) {
    let [row_quads, heads, room] = ["row_quads", "heads", "room"].map(|name| host.word(name) as usize);
    let width = 4 * row_quads;
    let (token, layout) = &host.inputs[0];
    let (positions, places) = &host.inputs[1];
    let cache = host.outputs.remove(0);
    for (head, (own, new)) in cache.chunks_mut(room * width).zip(token[..layout.len()].chunks(width)).enumerate() {
        let position = positions[places.position(head / heads) as usize] as usize;
        own[position * width..][..width].copy_from_slice(new);
    }
}

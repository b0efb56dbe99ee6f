//! `server MODULE.wasm PORT`: writes the module's JavaScript bindings, and serves them with the page on 127.0.0.1.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use tiny_http::{Header, Response, Server};
use wasm_bindgen_cli_support::Bindgen;

fn main() -> Result<()> {
    let [_, module, port] = &std::env::args().collect::<Vec<_>>()[..] else { bail!("usage: server MODULE.wasm PORT") };
    let port: u16 = port.parse().with_context(|| format!("{port:?} is not a port"))?;
    let bindings = Path::new(module).with_extension("bindings");
    Bindgen::new().input_path(module).web(true)?.omit_default_module_path(false).generate(&bindings)?;

    let mut files = HashMap::new();
    for folder in [&Path::new(env!("CARGO_MANIFEST_DIR")).join("../page"), &bindings] {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            files.insert(format!("/{}", entry.file_name().display()), entry.path());
        }
    }

    let server = Server::http(("127.0.0.1", port)).map_err(|error| anyhow!("port {port}: {error}; name another"))?;
    println!("Open http://{}/", server.server_addr());
    for request in server.incoming_requests() {
        let name = request.url().split('?').next().filter(|&name| name != "/").unwrap_or("/index.html");
        let response = match files.get(name).and_then(|path| fs::read(path).ok()) {
            Some(bytes) => Response::from_data(bytes).with_header(content_type(name)),
            None => Response::from_string("not found").with_status_code(404),
        };
        // A visitor who has left is no reason to stop.
        request.respond(response).ok();
    }
    Ok(())
}

fn content_type(name: &str) -> Header {
    let kind = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css",
        Some("js") => "text/javascript",
        Some("wasm") => "application/wasm",
        _ => "application/octet-stream",
    };
    Header::from_bytes("Content-Type", kind).expect("these are ASCII")
}

//! Generates the gRPC code, and the description that reflection serves. It needs no `protoc`.

use std::path::PathBuf;

const PUBLIC: &str = "tandem/v1/tandem.proto";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=tandem");
    let files = [PUBLIC, "tandem/internal/node.proto", "tandem/internal/kv.proto"];
    tonic_prost_build::configure().compile_fds(protox::compile(files, ["."])?)?;

    let mut public = protox::Compiler::new(["."])?;
    let encoded = public.include_source_info(true).open_file(PUBLIC)?.encode_file_descriptor_set();
    Ok(std::fs::write(PathBuf::from(std::env::var("OUT_DIR")?).join("tandem.v1.bin"), encoded)?)
}

//! Generates the gRPC code. It needs no `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=tandem");
    let files =
        ["tandem/v1/tandem.proto", "tandem/internal/node.proto", "tandem/internal/kv.proto"];
    tonic_prost_build::configure().compile_fds(protox::compile(files, ["."])?)?;
    Ok(())
}

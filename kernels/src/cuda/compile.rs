//! Chooses an NVRTC, and keeps what it has compiled on disk.
//!
//! Kernels are compiled to machine code, not to PTX, which a driver refuses if it is from a later
//! minor release.

use std::io::Write;
use std::path::{Path, PathBuf};

use tandem_domain::Digest;

use super::library;
use super::nvrtc::Nvrtc;
use super::program::{HEADERS, Program};
use super::system::{Gpu, Version};
use crate::DeviceError;

/// NVRTC.
#[derive(Clone, Debug)]
pub struct Compiler {
    /// Its release.
    pub version: Version,
    nvrtc: Nvrtc,
    capabilities: Vec<u32>,
    pub(super) cache: Option<PathBuf>,
}

/// A kernel's machine code.
pub struct Compiled {
    /// The image that the driver loads.
    pub cubin: Vec<u8>,
    /// What the compiler said, with the kernel's registers and spills.
    pub log: String,
}

/// How to get an NVRTC that suits a driver.
fn remedy(driver: Version) -> String {
    let (package, folder) = match driver.0 {
        ..=12 => ("nvidia-cuda-nvrtc-cu12", "cuda_nvrtc"),
        _ => ("'nvidia-cuda-nvrtc==13.*'", "cu13"),
    };
    format!(
        "install the CUDA {} toolkit, or run `pip install --target DIR {package}` and set \
         CUDA_HOME=DIR/nvidia/{folder}",
        driver.0
    )
}

impl Compiler {
    /// Finds an NVRTC whose code a driver of this version runs. `cache` is a folder for that code.
    pub fn find(driver: Version, cache: Option<&Path>) -> Result<Self, DeviceError> {
        let judge = |nvrtc: Nvrtc| {
            let broken = |cause| format!("NVRTC does not work: {cause}");
            let version = nvrtc.version().map_err(broken)?;
            if version.0 < 12 {
                return Err(format!("NVRTC {version} is too old"));
            }
            if version.0 > driver.0 {
                return Err(format!("NVRTC {version} is too new for a CUDA {driver} driver"));
            }
            let capabilities = nvrtc.capabilities().map_err(broken)?;
            Ok(Self { version, nvrtc, capabilities, cache: cache.map(Path::to_owned) })
        };
        let mut first_refusal = None;
        for library in library::candidates("nvrtc") {
            match judge(Nvrtc::new(library)) {
                Ok(compiler) => return Ok(compiler),
                Err(cause) => _ = first_refusal.get_or_insert(cause),
            }
        }
        let missing = "NVRTC (libnvrtc.so), which compiles the GPU kernels, was not found";
        let cause = first_refusal.as_deref().unwrap_or(missing);
        Err(DeviceError::Unavailable(format!("{cause}; {}", remedy(driver))))
    }

    /// Checks that it knows this GPU.
    pub fn check(&self, gpu: &Gpu) -> Result<(), DeviceError> {
        if self.capabilities.contains(&gpu.capability) {
            return Ok(());
        }
        let version = self.version;
        let remedy = remedy(gpu.driver);
        Err(DeviceError::Unavailable(format!("NVRTC {version} is too old for {gpu}; {remedy}")))
    }

    /// A program's machine code, from the cache if it is there and whole.
    pub(super) fn cubin(&self, program: &Program, capability: u32) -> Result<Vec<u8>, DeviceError> {
        let version = self.version.to_string();
        let options = program.options(capability);
        let texts = HEADERS.iter().map(|(_, text)| *text).chain([program.source, &version]);
        let key = Digest::of("kernel", texts.chain(options.iter().map(String::as_str)));
        let name = format!("{}-sm_{capability}-{key}", program.name);
        let path = self.cache.as_ref().map(|folder| folder.join(name));
        // A file is its seal, then the code. The driver trusts an image, so a damaged one is unsafe.
        let seal = |cubin: &[u8]| Digest::of("cubin", [&key.0, cubin]).0;

        let stored = path.as_ref().and_then(|path| std::fs::read(path).ok()).unwrap_or_default();
        if let Some((_, cubin)) = stored.split_first_chunk().filter(|(s, c)| **s == seal(c)) {
            return Ok(cubin.into());
        }
        let Compiled { cubin, .. } = self.compile(program, capability)?;
        if let Some(path) = path
            && let Err(error) = store(&path, &[&seal(&cubin), &cubin])
        {
            static WARNED: std::sync::Once = std::sync::Once::new();
            WARNED.call_once(|| {
                let folder = path.parent().unwrap_or(&path).display();
                tracing::warn!(
                    "cannot keep kernels in {folder}: {error}; every start compiles them until \
                     --kernel-cache names a writable folder"
                );
            });
        }
        Ok(cubin)
    }

    /// Names all that the timings of these programs depend on.
    pub(super) fn tuning_key(&self, gpu: &Gpu, programs: &[Program]) -> Digest {
        let Gpu { model, capability, multiprocessors, memory, driver, .. } = gpu;
        // The driver's API tells only the CUDA version, which many of its releases share.
        let release = std::fs::read_to_string("/sys/module/nvidia/version").unwrap_or_default();
        let mut parts = vec![
            format!("{model} {multiprocessors} {memory} {driver} {release} {}", self.version),
            env!("CARGO_PKG_VERSION").into(),
        ];
        parts.extend(HEADERS.iter().map(|(_, text)| text.to_string()));
        for program in programs {
            parts.push(program.source.into());
            parts.extend(program.options(*capability));
        }
        Digest::of("tuning", parts)
    }

    /// Compiles a program for a compute capability, such as 90. It needs no GPU.
    pub fn compile(&self, program: &Program, capability: u32) -> Result<Compiled, DeviceError> {
        let mut log = String::new();
        let options = program.options(capability);
        let cubin = self
            .nvrtc
            .compile(program.file, program.source, HEADERS, &options, &mut log)
            .map_err(|error| {
            let said = log.split_whitespace().collect::<Vec<_>>().join(" ");
            let remedy = match said.contains("libnvrtc-builtins") {
                true => "add NVRTC's folder to LD_LIBRARY_PATH",
                false => "please report this with the output of `tandem doctor`",
            };
            DeviceError::Unavailable(format!(
                "NVRTC {} cannot compile {} ({error}): {said}; {remedy}",
                self.version, program.name
            ))
        })?;
        Ok(Compiled { cubin, log })
    }
}

/// Writes a file so that no reader sees a part of it.
fn store(path: &Path, parts: &[&[u8]]) -> std::io::Result<()> {
    let folder = path.parent().expect("a cached file is in a folder");
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    parts.iter().try_for_each(|part| file.write_all(part))?;
    file.persist(path).map(drop).map_err(|failure| failure.error)
}

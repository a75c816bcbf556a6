//! The variables with which workers find NVIDIA's libraries and tools, or the emulated GPU.

use std::env::{split_paths, var_os};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::stage::PYTHON_QUERY_LIMIT;

pub const LIBRARY_PATH: &str = "LD_LIBRARY_PATH";

/// Compute capability, multiprocessors and MiB. Few multiprocessors keep the emulation quick.
const EMULATED_GPU: &str = "90:2:4096";

pub struct Environment(Vec<(&'static str, OsString)>);

fn folders_in(variable: &str) -> Vec<PathBuf> {
    let folders =
        var_os(variable).map(|list| Vec::from_iter(split_paths(&list))).unwrap_or_default();
    folders.into_iter().filter(|folder| !folder.as_os_str().is_empty()).collect()
}

/// The roots of the CUDA toolkits: the one that is named, that of `nvcc`, and the usual one.
fn toolkits() -> Vec<PathBuf> {
    let nvcc =
        folders_in("PATH").into_iter().find_map(|folder| folder.join("nvcc").canonicalize().ok());
    let of_nvcc = nvcc.and_then(|nvcc| Some(nvcc.ancestors().nth(2)?.to_owned()));
    let named = [folders_in("CUDA_HOME"), folders_in("CUDA_PATH")].concat();
    named.into_iter().chain(of_nvcc).chain(["/usr/local/cuda".into()]).collect()
}

/// The library folders of NVIDIA's wheels, which PyTorch brings along.
async fn wheel_libraries(python: &Path) -> Vec<PathBuf> {
    let mut ask = tokio::process::Command::new(python);
    ask.args(["-c", "import sys; print(*sys.path, sep='\\n')"])
        .stdin(Stdio::null())
        .kill_on_drop(true);
    let Ok(Ok(answer)) = tokio::time::timeout(PYTHON_QUERY_LIMIT, ask.output()).await else {
        return Vec::new();
    };
    let answer = String::from_utf8_lossy(&answer.stdout);
    let sites = answer.lines().filter(|site| !site.is_empty());
    let wheels = sites.flat_map(|site| std::fs::read_dir(Path::new(site).join("nvidia"))).flatten();
    wheels.flatten().map(|wheel| wheel.path().join("lib")).collect()
}

impl Environment {
    /// All that the CPU needs.
    pub fn new(scratch: &Path) -> Self {
        // Whatever a killed worker leaves behind then goes with that folder.
        Self(vec![("TMPDIR", scratch.into())])
    }

    /// What the user has on the paths comes first.
    pub async fn for_gpu(scratch: &Path, python: &Path) -> anyhow::Result<Self> {
        let toolkits = toolkits();
        let in_toolkits = |name| toolkits.iter().map(move |root| root.join(name));
        let mut libraries = folders_in(LIBRARY_PATH);
        libraries.extend(wheel_libraries(python).await);
        libraries.extend(in_toolkits("lib64").chain(in_toolkits("lib")));
        let tools = folders_in("PATH").into_iter().chain(in_toolkits("bin"));
        let mut environment = Self::new(scratch);
        environment.0.push((LIBRARY_PATH, std::env::join_paths(libraries)?));
        environment.0.push(("PATH", std::env::join_paths(tools)?));
        Ok(environment)
    }

    /// `None` without the emulator, or without the C++ compiler with which it builds the kernels.
    pub fn for_emulator(scratch: &Path, emulator: &Path) -> anyhow::Result<Option<Self>> {
        let has_compiler = folders_in("PATH").iter().any(|folder| folder.join("c++").is_file());
        let Some(emulator) = emulator.canonicalize().ok().filter(|_| has_compiler) else {
            return Ok(None);
        };
        let libraries = ["cuda", "nvrtc", "cublasLt", "nccl"].map(|name| emulator.join(name));
        let mut environment = Self::new(scratch);
        environment.0.extend([
            (LIBRARY_PATH, std::env::join_paths(libraries)?),
            // A real toolkit's NVRTC would come first otherwise.
            ("CUDA_HOME", scratch.into()),
            ("STAND_IN_FOLDER", scratch.into()),
            ("STAND_IN_MODULES", var_os("STAND_IN_MODULES").unwrap_or(scratch.into())),
            ("STAND_IN_GPUS", var_os("STAND_IN_GPUS").unwrap_or(EMULATED_GPU.into())),
        ]);
        Ok(Some(environment))
    }

    /// Also removes the user's settings for Tandem, which would change what is checked.
    pub fn apply(&self, command: &mut Command) {
        for (name, _) in std::env::vars_os() {
            if ["TANDEM_", "OTEL_"].iter().any(|start| name.to_string_lossy().starts_with(start)) {
                command.env_remove(name);
            }
        }
        command.envs(self.0.iter().cloned());
    }
}

//! A machine with stand-ins for NVIDIA's libraries. They are chosen through the environment and
//! are loaded for good, so whatever uses them runs in a process of its own.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Output;
use std::sync::OnceLock;

use tandem_domain::Digest;
use tandem_kernels::cuda::{Compiler, Cuda, Driver, wait_until_closed};
use tandem_tests::client::HANG;
use tempfile::TempDir;

/// Set in a test's own process.
const INSIDE: &str = "STAND_IN_INSIDE";

/// Few multiprocessors, so that small batches fill the GPU and blocks take several tasks.
pub const GPU: &str = "90:2:4096";

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// NVIDIA's compiler and headers.
pub fn toolkit() -> PathBuf {
    let folder = repository().join(".tools/cuda/nvidia/cu13");
    assert!(folder.is_dir(), "NVIDIA's compiler is missing; run scripts/tools.sh cuda");
    folder
}

/// Builds the stand-ins, once for each version of their sources.
pub fn libraries() -> &'static Path {
    static BUILT: OnceLock<PathBuf> = OnceLock::new();
    BUILT.get_or_init(|| {
        let sources = repository().join("tests/cuda/stand_in");
        let mut files: Vec<_> =
            fs::read_dir(&sources).unwrap().map(|f| f.unwrap().path()).collect();
        files.sort();
        let version = Digest::of("stand-in", files.iter().map(|file| fs::read(file).unwrap()));
        let built = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("stand-in-{version}"));
        if !built.exists() {
            let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
            let mut build = std::process::Command::new(sources.join("build.sh"));
            assert!(
                build.arg(toolkit().join("include")).arg(folder.path()).status().unwrap().success()
            );
            // Another process may have been quicker.
            assert!(fs::rename(folder.path(), &built).is_ok() || built.exists());
        }
        built
    })
}

pub struct Machine {
    /// Holds the kernel cache and the driver's trace.
    pub folder: TempDir,
    variables: Vec<(&'static str, OsString)>,
}

impl Machine {
    /// `gpus` has capability:multiprocessors:MiB for each, separated by commas.
    pub fn new(gpus: &str) -> Self {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("trace"), "").unwrap();
        let stand_ins = ["cuda", "nvrtc", "cublasLt", "nccl"].map(|name| libraries().join(name));
        let path = [folder.path().to_owned()].into_iter().chain(stand_ins);
        let mut variables = vec![
            ("LD_LIBRARY_PATH", std::env::join_paths(path).unwrap()),
            ("STAND_IN_GPUS", gpus.into()),
            ("STAND_IN_MODULES", libraries().into()),
        ];
        let own = ["STAND_IN_FOLDER", "XDG_CACHE_HOME", "CUDA_HOME"];
        variables.extend(own.map(|name| (name, folder.path().into())));
        Self { folder, variables }
    }

    pub fn with(mut self, variable: &'static str, value: impl Into<OsString>) -> Self {
        self.variables.push((variable, value.into()));
        self
    }

    /// Hides a library, a real one too, behind empty files at which the loader gives up.
    pub fn without(self, library: &str) -> Self {
        for version in ["", ".1", ".2", ".11", ".12", ".13"] {
            fs::write(self.folder.path().join(format!("lib{library}.so{version}")), "").unwrap();
        }
        self
    }

    /// The `tandem` binary on this machine.
    pub fn tandem(&self, args: &[&str]) -> tokio::process::Command {
        let mut command = tandem_tests::process::command(env!("CARGO_BIN_EXE_tandem"), args);
        command.env_remove("TANDEM_DEVICE").envs(self.variables.clone());
        command
    }

    /// Runs a test in a process of its own on this machine.
    pub fn attempt(&self, test: &str) -> Output {
        let mut command = std::process::Command::new(std::env::current_exe().unwrap());
        command.args([test, "--exact", "--nocapture", "--include-ignored"]);
        command.env(INSIDE, "1").env("RUST_BACKTRACE", "0").envs(self.variables.clone());
        command.output().unwrap()
    }

    pub fn trace(&self) -> Trace {
        Trace { path: self.folder.path().join("trace"), seen: 0 }
    }

    pub fn break_gpu(&self, ordinal: usize) {
        break_gpu(self.folder.path(), ordinal);
    }
}

/// In a test's own process, calls `body` and returns `None`. Outside, returns the name of the test
/// in which `body` is written, to run it there.
pub fn inside<F: FnOnce()>(body: F) -> Option<&'static str> {
    if std::env::var_os(INSIDE).is_some() {
        body();
        // NCCL's threads and the nodes' threads free their memory after their owners are dropped.
        assert!(wait_until_closed(HANG), "something still holds a GPU after the test");
        return None;
    }
    let closure = std::any::type_name::<F>();
    Some(closure.strip_prefix("cuda::").unwrap().trim_end_matches("::{{closure}}"))
}

/// Runs `body` on a machine. It has to be all that its test does.
pub fn on(machine: impl FnOnce() -> Machine, body: impl FnOnce()) {
    let Some(test) = inside(body) else { return };
    let Output { stdout, stderr, status } = machine().attempt(test);
    let said = format!("{}{}", String::from_utf8_lossy(&stdout), String::from_utf8_lossy(&stderr));
    assert!(status.success() && said.contains(" 1 passed"), "{status}\n{said}");
    print!("{said}");
}

/// Opens a GPU of the machine that this process runs on.
pub fn open(ordinal: usize) -> Cuda {
    let driver = Driver::start().unwrap();
    Cuda::open(&driver.gpus[ordinal], &Compiler::find(driver.version, None).unwrap()).unwrap()
}

/// Makes a GPU of the machine that this process runs on fail.
pub fn break_gpu_here(ordinal: usize) {
    break_gpu(&folder_here(), ordinal);
}

fn break_gpu(folder: &Path, ordinal: usize) {
    fs::write(folder.join(format!("fault-{ordinal}")), "").unwrap();
}

pub fn folder_here() -> PathBuf {
    std::env::var_os("STAND_IN_FOLDER").unwrap().into()
}

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Runtime::new().unwrap().block_on(future)
}

/// The calls that the driver has had.
pub struct Trace {
    path: PathBuf,
    seen: usize,
}

impl Trace {
    /// Of the machine that this process runs on.
    pub fn here() -> Self {
        Self { path: folder_here().join("trace"), seen: 0 }
    }

    /// Those since the last time, each as its name and its GPU.
    pub fn calls(&mut self) -> Calls {
        let all = fs::read_to_string(&self.path).unwrap();
        let whole = all.rfind('\n').map_or(0, |end| end + 1);
        let new = &all[std::mem::replace(&mut self.seen, whole)..whole];
        let parse = |line: &str| {
            let (name, gpu) = line.split_once(' ').unwrap();
            (name.trim_end_matches("_v2").to_owned(), gpu.parse().unwrap())
        };
        Calls(new.lines().map(parse).collect())
    }
}

#[derive(Debug)]
pub struct Calls(pub Vec<(String, usize)>);

impl Calls {
    pub fn count(&self, name: &str) -> usize {
        self.0.iter().filter(|call| call.0 == name).count()
    }

    /// The GPUs that had such a call, in order.
    pub fn gpus(&self, name: &str) -> Vec<usize> {
        let gpus = self.0.iter().filter(|call| call.0 == name).map(|call| call.1);
        gpus.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
    }
}

//! Finds the toolkit's libraries, also where the system's loader does not look.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use libloading::Library;

/// Each copy of `lib<stem>.so` that loads, in the order of preference: that of the toolkit which the
/// user names, then the loader's, then with no toolkit named that of the usual one.
pub fn candidates(stem: &str) -> impl Iterator<Item = Library> {
    let named = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(std::env::var_os);
    let named = named.map(PathBuf::from).find(|root| !root.as_os_str().is_empty());
    let usual = named.is_none().then(|| PathBuf::from("/usr/local/cuda"));
    let in_toolkit = |root: Option<PathBuf>| {
        let folders = root.into_iter().flat_map(|root| [root.join("lib64"), root.join("lib")]);
        folders.filter_map(|folder| load_from(&folder, stem))
    };
    let by_name = ["", ".13", ".12", ".11.2"].into_iter();
    let by_name = by_name.filter_map(move |version| load(format!("lib{stem}.so{version}").into()));
    in_toolkit(named).chain(by_name).chain(in_toolkit(usual))
}

/// Loads the driver from the folder at which GKE and others mount it, if it is there.
///
/// An image cannot put that folder in the loader's cache, since it is empty when the image is built,
/// and the loader ignores `LD_LIBRARY_PATH` for a binary that has a capability. Once a library is
/// loaded, whoever asks for it by name gets it.
pub fn load_mounted_driver() {
    const FOLDER: &str = "/usr/local/nvidia/lib64";
    // NCCL asks for the second.
    for name in ["libcuda.so.1", "libnvidia-ml.so.1"] {
        std::mem::forget(load(Path::new(FOLDER).join(name).into()));
    }
}

fn load(file: OsString) -> Option<Library> {
    // SAFETY: it is a library of a driver or a toolkit that the user installed or named.
    unsafe { Library::new(file) }.ok()
}

fn load_from(folder: &Path, stem: &str) -> Option<Library> {
    let first = |start: String| {
        let files = std::fs::read_dir(folder).ok()?.flatten().map(|file| file.file_name());
        let name =
            files.filter(|name| name.as_encoded_bytes().starts_with(start.as_bytes())).max()?;
        load(folder.join(name).into())
    };
    // NVRTC asks the loader for this by name, and does not look beside itself.
    std::mem::forget(first(format!("lib{stem}-builtins.so")));
    first(format!("lib{stem}.so"))
}

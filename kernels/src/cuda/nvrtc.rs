//! The calls of one NVRTC library. cudarc's own calls go to whichever the loader finds first, which
//! need not be the one that suits the driver and the GPU.

use std::ffi::{CString, c_char, c_int};
use std::ptr::null_mut;

use cudarc::nvrtc::sys::{nvrtcProgram, nvrtcResult};
use libloading::Library;

use super::system::Version;

type Text = *const c_char;

/// A library that stays loaded for good.
#[derive(Clone, Copy, Debug)]
pub struct Nvrtc(&'static Library);

/// Calls the function of this name, which `nvrtc.h` declares with these parameters.
macro_rules! call {
    ($nvrtc:expr, $name:ident($($argument:expr => $type:ty),*)) => {
        $nvrtc.0
            .get::<unsafe extern "C" fn($($type),*) -> nvrtcResult>(stringify!($name))
            .map_err(|_| format!("it lacks {}", stringify!($name)))
            .and_then(|function| function($($argument),*).result().map_err(|e| format!("{:?}", e.0)))
    };
}

/// C strings, with the array of their addresses.
struct Strings {
    _owned: Vec<CString>,
    pointers: Vec<Text>,
}

impl Strings {
    fn new<'a>(texts: impl IntoIterator<Item = &'a str>) -> Self {
        let c_string = |text| CString::new(text).expect("sources and options have no NUL");
        let owned: Vec<_> = texts.into_iter().map(c_string).collect();
        Self { pointers: owned.iter().map(|text| text.as_ptr()).collect(), _owned: owned }
    }
}

impl Nvrtc {
    pub fn new(library: Library) -> Self {
        Self(Box::leak(Box::new(library)))
    }

    pub fn version(self) -> Result<Version, String> {
        let mut major = 0;
        let mut minor = 0;
        // SAFETY: it writes two numbers.
        unsafe { call!(self, nvrtcVersion(&mut major => *mut c_int, &mut minor => *mut c_int)) }?;
        Ok(Version(major as u32, minor as u32))
    }

    /// The compute capabilities that it compiles for.
    pub fn capabilities(self) -> Result<Vec<u32>, String> {
        let mut count = 0;
        // SAFETY: it writes one number.
        unsafe { call!(self, nvrtcGetNumSupportedArchs(&mut count => *mut c_int)) }?;
        let mut all = vec![0u32; count as usize];
        // SAFETY: it writes that many numbers.
        unsafe { call!(self, nvrtcGetSupportedArchs(all.as_mut_ptr().cast() => *mut c_int)) }?;
        Ok(all)
    }

    /// Compiles a file, given like the headers as its name and text. `log` gets what NVRTC said.
    pub fn compile(
        self,
        file: &str,
        source: &str,
        headers: &[(&str, &str)],
        options: &[String],
        log: &mut String,
    ) -> Result<Vec<u8>, String> {
        let main = Strings::new([source, file]);
        let names = Strings::new(headers.iter().map(|(name, _)| *name));
        let texts = Strings::new(headers.iter().map(|(_, text)| *text));
        let options = Strings::new(options.iter().map(String::as_str));
        let mut raw = null_mut();
        macro_rules! fetch {
            ($size:ident, $get:ident) => {{
                let mut len = 0;
                call!(self, $size(raw => nvrtcProgram, &mut len => *mut usize)).and_then(|()| {
                    let mut bytes = vec![0u8; len];
                    call!(self, $get(raw => nvrtcProgram, bytes.as_mut_ptr() => *mut u8))?;
                    Ok(bytes)
                })
            }};
        }
        // SAFETY: the strings outlive the calls, each array has the length given with it, each
        // buffer has the size that NVRTC has just named, and the program is destroyed once, last.
        unsafe {
            call!(self, nvrtcCreateProgram(
                &mut raw => *mut nvrtcProgram,
                main.pointers[0] => Text,
                main.pointers[1] => Text,
                headers.len() as c_int => c_int,
                texts.pointers.as_ptr() => *const Text,
                names.pointers.as_ptr() => *const Text
            ))?;
            let compiled = call!(self, nvrtcCompileProgram(
                raw => nvrtcProgram,
                options.pointers.len() as c_int => c_int,
                options.pointers.as_ptr() => *const Text
            ));
            let said = fetch!(nvrtcGetProgramLogSize, nvrtcGetProgramLog).unwrap_or_default();
            *log = String::from_utf8_lossy(&said).trim_end_matches('\0').into();
            let cubin = compiled.and_then(|()| fetch!(nvrtcGetCUBINSize, nvrtcGetCUBIN));
            call!(self, nvrtcDestroyProgram(&mut raw => *mut nvrtcProgram))?;
            cubin
        }
    }
}

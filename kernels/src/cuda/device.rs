//! An open GPU: its context, its kernels, and the GPUs that it can copy from.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use cudarc::driver::sys;
use parking_lot::{Mutex, RwLock};

use super::compile::Compiler;
use super::driver::{Context, Memory};
use super::launch::Kernel;
use super::program::Program;
use super::stream_context::StreamContext;
use super::system::Gpu;
use super::tiling_choice::VariantPolicy;
use crate::DeviceError;

pub struct DeviceContext {
    pub gpu: Gpu,
    pub kind: String,
    pub context: Arc<Context>,
    pub compiler: Compiler,
    pub variant_policy: RwLock<VariantPolicy>,
    /// By name. They stay until the device is closed, so a recorded launch need not hold its own.
    kernels: Mutex<HashMap<String, Arc<Kernel>>>,
    /// The other GPUs, by ordinal, from which a test copy arrived intact.
    sources: Mutex<HashSet<usize>>,
}

impl DeviceContext {
    pub fn open(gpu: &Gpu, compiler: &Compiler) -> Result<Arc<Self>, DeviceError> {
        gpu.check()?;
        compiler.check(gpu)?;
        Ok(Arc::new(Self {
            gpu: gpu.clone(),
            kind: format!("cuda sm_{}", gpu.capability),
            context: gpu.context()?,
            compiler: compiler.clone(),
            variant_policy: RwLock::default(),
            kernels: Mutex::default(),
            sources: Mutex::default(),
        }))
    }

    /// Loads these programs, after compiling side by side those that no cache has.
    pub fn kernels(&self, programs: &[Program]) -> Result<Vec<Arc<Kernel>>, DeviceError> {
        let mut kernels = self.kernels.lock();
        let mut missing: Vec<_> =
            programs.iter().filter(|p| !kernels.contains_key(&p.name)).collect();
        missing.dedup_by_key(|program| &program.name);
        let cubins: Vec<_> = std::thread::scope(|scope| {
            let compile =
                |program| scope.spawn(move || self.compiler.cubin(program, self.gpu.capability));
            let jobs: Vec<_> = missing.iter().copied().map(compile).collect();
            jobs.into_iter().map(|job| job.join().expect("compiling does not panic")).collect()
        });
        for (program, cubin) in missing.into_iter().zip(cubins) {
            let kernel =
                Kernel::load(&self.context, program, &cubin?, self.gpu.has_dependent_launch())?;
            kernels.insert(program.name.clone(), Arc::new(kernel));
        }
        Ok(programs.iter().map(|program| Arc::clone(&kernels[&program.name])).collect())
    }

    pub fn kernel(&self, program: Program) -> Result<Arc<Kernel>, DeviceError> {
        Ok(self.kernels(&[program])?.remove(0))
    }

    pub fn launch_counts(&self) -> BTreeMap<String, u64> {
        self.kernels.lock().iter().map(|(name, kernel)| (name.clone(), kernel.launches())).collect()
    }

    pub fn reaches(&self, source: &Self) -> bool {
        self.gpu.ordinal == source.gpu.ordinal || self.sources.lock().contains(&source.gpu.ordinal)
    }

    /// Allows copies from `source` if a test copy arrives intact. On some machines, with an IOMMU
    /// or a PCIe switch in the way, the driver offers direct access that loses data silently.
    pub fn link(
        &self,
        stream_context: &mut StreamContext,
        source: &Self,
        source_stream: &mut StreamContext,
    ) -> Result<(), DeviceError> {
        const TEST_BYTES: usize = 1 << 20;
        let mut is_direct = 0;
        let peer = &source.context;
        // SAFETY: both devices exist, and it writes one number.
        self.context.call("asking for peer access", || unsafe {
            sys::cuDeviceCanAccessPeer(&mut is_direct, self.context.device, peer.device)
        })?;
        if is_direct != 0 {
            // If this is refused or was done before, the copy still works, at worst through the host.
            for (own, other) in [(&self.context, peer), (peer, &self.context)] {
                // SAFETY: both contexts are alive.
                own.attempt(|| unsafe { sys::cuCtxEnablePeerAccess(other.raw.0, 0) });
            }
        }
        let mut sent = vec![0; TEST_BYTES];
        let mut arrived = vec![0; TEST_BYTES];
        fastrand::fill(&mut sent);
        let from = Memory::new(peer, TEST_BYTES)?;
        let to = stream_context.zeroed(TEST_BYTES)?;
        source_stream.write_bytes(&from, &sent)?;
        stream_context.stream.fetch(&to, &source_stream.stream, &from, TEST_BYTES)?;
        stream_context.read(&to, &mut arrived)?;
        if arrived != sent {
            return Err(DeviceError::Unavailable(format!(
                "a test copy from {} to {} arrived damaged; check the IOMMU and ACS settings",
                peer.name, self.context.name
            )));
        }
        self.sources.lock().insert(source.gpu.ordinal);
        Ok(())
    }
}

//! Descriptions of rows in device memory, from which TMA copies them.

use std::sync::Arc;

use cudarc::driver::sys;

use super::driver::{Context, Memory};
use crate::DeviceError;

/// Values in one line of a box: the 128 bytes that are swizzled together.
const BOX_COLUMNS: u32 = 64;

/// Rows of 16-bit values from the start of their memory, with none in between.
#[derive(Clone, Copy)]
pub struct DenseRows<'a> {
    pub memory: &'a Arc<Memory>,
    pub rows: usize,
    pub width: usize,
    /// The columns before this one are left out.
    pub first_column: usize,
}

/// A kernel's argument that describes rows.
pub struct TensorMap {
    pub memory: Arc<Memory>,
    pub encoded: [u64; 16],
}

impl TensorMap {
    /// A map whose copies bring one panel of `box_rows` lines, as `wgmma.cuh` describes it.
    pub fn new(context: &Context, of: DenseRows<'_>, box_rows: usize) -> Result<Self, DeviceError> {
        let row_bytes = of.width * size_of::<u16>();
        let skipped = of.first_column * size_of::<u16>();
        let address = of.memory.at(skipped, of.rows * row_bytes - skipped);
        let mut map = sys::CUtensorMap { opaque: [0; 16] };
        // SAFETY: `at` has checked the range, and each array has the length that a rank of two asks for.
        context.call("describing rows to TMA", || unsafe {
            sys::cuTensorMapEncodeTiled(
                &mut map,
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16,
                2,
                std::ptr::without_provenance_mut(address as usize),
                [(of.width - of.first_column) as u64, of.rows as u64].as_ptr(),
                [row_bytes as u64].as_ptr(),
                [BOX_COLUMNS, box_rows as u32].as_ptr(),
                [1, 1].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        })?;
        Ok(Self { memory: Arc::clone(of.memory), encoded: map.opaque })
    }
}

use wustite::{DType, Device, KernelSet, Stream, Tensor};

fn devices() -> [Device; 2] {
    [Device::cpu(), Device::emulated(KernelSet::Portable)]
}

#[test]
fn a_copy_follows_strides() {
    for device in devices() {
        let from = Tensor::from_slice(&device, &[2, 3, 4], &(0..24).collect::<Vec<i32>>()).unwrap();
        let mut to = Tensor::zeros(&device, DType::I32, &[3, 2, 2]).unwrap();
        let part = from.view().narrow(2, 1..3).unwrap().permute(&[1, 0, 2]).unwrap();
        Stream::new(&device).unwrap().scope(|s| s.copy(part, to.view_mut())).unwrap();
        assert_eq!(to.to_vec::<i32>().unwrap(), [1, 2, 13, 14, 5, 6, 17, 18, 9, 10, 21, 22]);
    }
}

#[test]
fn a_slice_of_rows_splits_into_heads_but_does_not_flatten() {
    let fused = Tensor::zeros(&Device::cpu(), DType::BF16, &[5, 768]).unwrap();
    let keys = fused.view().narrow(1, 512..640).unwrap();
    assert_eq!(keys.reshape(&[5, 2, 64]).unwrap().strides(), [768, 64, 1]);
    assert_eq!(keys.address(), fused.view().address() + 1024);
    assert!(keys.reshape(&[640]).is_err());
    assert!(keys.narrow(0, 3..6).is_err());
}

#[test]
fn uploads_outgrow_their_staging_memory() {
    for device in devices() {
        let mut rows = Tensor::zeros(&device, DType::I32, &[3, 15_000]).unwrap();
        let view = rows.view_mut();
        let upload = |s: &mut wustite::Scope| {
            (0..3).try_for_each(|row| s.upload(&[row as i32 + 1; 15_000], view.select(0, row)?))
        };
        Stream::new(&device).unwrap().scope(upload).unwrap();
        assert!(rows.to_vec::<i32>().unwrap().iter().enumerate().all(|(i, &value)| value == i as i32 / 15_000 + 1));
    }
}

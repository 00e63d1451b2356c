//! Shares the machine's devices out among replicas.

use plimsoll_model::Device;
use plimsoll_replica::{FLAGS, Flag};

const CPU_REPLICAS: usize = 2;
/// The share of a GPU's memory that its replicas use together.
const GPU_MEMORY_FRACTION: f64 = 0.9;

/// For each replica, the flags that give it its share. `devices` is the CPU alone, or GPUs.
pub fn place(
    devices: &[Device],
    replicas: Option<usize>,
    cores: usize,
) -> Vec<[(Flag, String); 2]> {
    let replicas =
        replicas.unwrap_or(if devices == [Device::Cpu] { CPU_REPLICAS } else { devices.len() });
    let place_one = |replica: usize| {
        let slot = replica % devices.len();
        let sharing = (replicas - slot).div_ceil(devices.len());
        let share = match devices[slot] {
            Device::Cpu => (FLAGS.threads, (cores / sharing).max(1).to_string()),
            _ => {
                (FLAGS.gpu_memory_fraction, format!("{:.4}", GPU_MEMORY_FRACTION / sharing as f64))
            }
        };
        [(FLAGS.device, devices[slot].to_string()), share]
    };
    (0..replicas).map(place_one).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shares(devices: &[Device], replicas: Option<usize>) -> Vec<String> {
        place(devices, replicas, 9)
            .iter()
            .map(|[device, share]| format!("{} {}", device.1, share.1))
            .collect()
    }

    #[test]
    fn replicas_split_the_device_that_they_share() {
        let gpus = [Device::Cuda(0), Device::Cuda(1)];
        assert_eq!(shares(&gpus, None), ["cuda:0 0.9000", "cuda:1 0.9000"]);
        assert_eq!(shares(&gpus, Some(3)), ["cuda:0 0.4500", "cuda:1 0.9000", "cuda:0 0.4500"]);
        assert_eq!(shares(&[Device::Cpu], None), ["cpu 4", "cpu 4"]);
        assert_eq!(shares(&[Device::Cpu], Some(10)), ["cpu 1"; 10]);
    }
}

//! Shares the machine's devices out among the replicas of one model or several.

use plimsoll_model::Device;
use plimsoll_replica::{FLAGS, Flag};

const CPU_REPLICAS: usize = 2;
/// The share of a GPU's memory that its replicas use together.
const GPU_MEMORY_FRACTION: f64 = 0.9;
/// What a replica needs on a GPU beside its weights: the driver's memory, and room for a step.
const GPU_OVERHEAD_BYTES: usize = 3 << 30;
/// A model this many times smaller than the largest gets no GPU to itself.
const SMALL_MODEL_RATIO: usize = 10;

/// One replica.
pub struct ReplicaPlacement {
    /// An index into the models.
    pub model: usize,
    /// The flags that give the replica its device, and its share of that.
    pub flags: [(Flag, String); 2],
}

/// `weights` has each model's size in bytes, and `replicas` is a count for each model. `devices` is
/// the CPU alone, or GPUs. Replicas that share a device split it by size.
pub fn place(
    weights: &[usize],
    devices: &[Device],
    replicas: Option<usize>,
    cores: usize,
) -> Vec<ReplicaPlacement> {
    let models = replica_models(weights, devices, replicas);
    let place_one = |(replica, &model): (usize, &usize)| {
        let slot = replica % devices.len();
        let sharing = models.iter().skip(slot).step_by(devices.len()).map(|&it| weights[it]);
        let share = match devices[slot] {
            Device::Cpu => {
                let threads = cores * weights[model] / sharing.sum::<usize>();
                (FLAGS.threads, threads.max(1).to_string())
            }
            _ => {
                let need = |weights: usize| (weights + GPU_OVERHEAD_BYTES) as f64;
                let part = need(weights[model]) / sharing.map(need).sum::<f64>();
                (FLAGS.gpu_memory_fraction, format!("{:.4}", GPU_MEMORY_FRACTION * part))
            }
        };
        ReplicaPlacement { model, flags: [(FLAGS.device, devices[slot].to_string()), share] }
    };
    models.iter().enumerate().map(place_one).collect()
}

/// The model of each replica, in the order in which the devices are dealt out.
fn replica_models(weights: &[usize], devices: &[Device], replicas: Option<usize>) -> Vec<usize> {
    let largest = weights.iter().copied().max().unwrap_or(0);
    let (large, small): (Vec<_>, Vec<_>) =
        (0..weights.len()).partition(|&model| weights[model] * SMALL_MODEL_RATIO > largest);
    let (of_large, of_small) = match replicas {
        Some(each) => (each * large.len(), each * small.len()),
        None if devices == [Device::Cpu] && weights.len() == 1 => (CPU_REPLICAS, 0),
        None => (devices.len().max(large.len()), small.len()),
    };
    let in_turn = |models: Vec<usize>, count| models.into_iter().cycle().take(count);
    in_turn(large, of_large).chain(in_turn(small, of_small)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const GPUS: [Device; 2] = [Device::Cuda(0), Device::Cuda(1)];

    fn shares(gibibytes: &[usize], devices: &[Device], replicas: Option<usize>) -> Vec<String> {
        let weights: Vec<_> = gibibytes.iter().map(|size| size << 30).collect();
        let describe = |ReplicaPlacement { model, flags: [device, share] }| {
            format!("{model} {} {}", device.1, share.1)
        };
        place(&weights, devices, replicas, 9).into_iter().map(describe).collect()
    }

    #[test]
    fn replicas_split_the_device_that_they_share() {
        assert_eq!(shares(&[1], &GPUS, None), ["0 cuda:0 0.9000", "0 cuda:1 0.9000"]);
        let three = ["0 cuda:0 0.4500", "0 cuda:1 0.9000", "0 cuda:0 0.4500"];
        assert_eq!(shares(&[1], &GPUS, Some(3)), three);
        assert_eq!(shares(&[1], &[Device::Cpu], None), ["0 cpu 4"; 2]);
        assert_eq!(shares(&[1], &[Device::Cpu], Some(10)), ["0 cpu 1"; 10]);
    }

    #[test]
    fn large_models_get_gpus_of_their_own_and_a_small_one_shares() {
        assert_eq!(shares(&[60, 16], &GPUS, None), ["0 cuda:0 0.9000", "1 cuda:1 0.9000"]);
        let with_small = ["1 cuda:0 0.8000", "1 cuda:1 0.9000", "0 cuda:0 0.1000"];
        assert_eq!(shares(&[1, 29], &GPUS, None), with_small);
        assert_eq!(shares(&[1, 29], &[Device::Cpu], None), ["1 cpu 8", "0 cpu 1"]);
        assert_eq!(shares(&[1, 2], &[Device::Cpu], Some(2)).len(), 4);
    }
}

//! Jobs under the real `mpirun`.

use std::process::Output;

use tilegrad::distributed::{self, DataParallel};
use tilegrad::optim::{Optimizer, Sgd};
use tilegrad::{Device, Gradients, Param, Tensor};

use crate::program::{PROGRAM, Scratch, assert_failed, json_lines, number, succeeded};
use crate::resume::saved_step;

/// Runs a job in which `@` is the program. One that hangs fails by its time limit.
fn mpirun(scratch: &Scratch, arguments: &str) -> Output {
    let mut command = scratch.command("mpirun", "");
    command.args(arguments.split(' ').map(|word| if word == "@" { PROGRAM } else { word }));
    let output = command.env("MPIEXEC_TIMEOUT", "120").output().expect("mpirun is missing: install MPICH or Open MPI");
    assert!(!String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).contains("TIMED OUT"));
    output
}

const SGD: &str = "train --json --optimizer sgd --lr 0.1 --momentum 0.5";

#[test]
fn ranks_give_the_weights_of_one_process_on_the_same_global_batch() {
    let scratch = Scratch::new();
    // The 1,438 examples end in a batch of 41, and then of 1, which leaves ranks with nothing.
    for (ranks, flags) in [(2, "--batch 127"), (3, "--batch 479 --clip 0.2"), (2, "--batch 33 --accumulate 4")] {
        let flags = format!("{SGD} {flags} --steps 50 --overwrite");
        let alone = json_lines(&scratch.run(&format!("{flags} --out alone")));
        let together = json_lines(&succeeded(mpirun(&scratch, &format!("-n {ranks} @ {flags} --out together"))));
        let difference = scratch.weights_differ_by("alone", "together");
        println!("{ranks} ranks, {flags}: the weights differ by {difference:e}");
        assert!(difference < 1e-4);
        assert_eq!(alone.len(), together.len(), "only rank 0 prints");
        for (alone, together) in alone.iter().zip(&together) {
            assert!(["loss", "test_loss"].iter().all(|key| (number(alone, key) - number(together, key)).abs() < 1e-4));
            assert_eq!(number(&together["communication"], "bytes"), 4.0 * 19_210.0);
        }
    }
}

#[test]
fn fine_tuning_is_shared_in_the_same_way() {
    let scratch = Scratch::new();
    std::fs::write(scratch.path("text.txt"), "The quick brown fox jumps over the lazy dog.\n".repeat(4)).unwrap();
    let flags = "finetune --model tiny --data text.txt --context 8 --batch 3 --optimizer sgd --lr 0.1 --device cpu";
    scratch.run(&format!("{flags} --steps 3 --out alone"));
    scratch.run(&format!("{flags} --steps 1 --out early"));
    succeeded(mpirun(&scratch, &format!("-n 2 @ {flags} --steps 3 --out together")));
    assert!(scratch.weights_differ_by("alone", "together") < 1e-6);
    assert!(scratch.weights_differ_by("alone", "early") > 1e-4);
}

#[test]
fn a_run_resumes_with_another_number_of_ranks() {
    let scratch = Scratch::new();
    scratch.run(&format!("{SGD} --steps 30 --out alone"));
    succeeded(mpirun(&scratch, &format!("-n 2 @ {SGD} --steps 7 --out mixed")));
    succeeded(mpirun(&scratch, "-n 3 @ train --resume --steps 19 --out mixed"));
    succeeded(mpirun(&scratch, "-n 1 @ train --resume --steps 30 --out mixed"));
    assert!(scratch.weights_differ_by("alone", "mixed") < 1e-4);
}

#[test]
fn a_failing_rank_ends_the_job_with_its_cause() {
    let scratch = Scratch::new();
    let job = |second: &str| mpirun(&scratch, &format!("-n 1 @ train --out run : -n 1 @ train --out run {second}"));
    assert_failed(&job("--data absent"), &["rank 1 of 2 failed", "absent"]);
    assert_failed(&job("--memory-budget 300kB"), &["rank 1 of 2 failed", "out of memory"]);
    assert_failed(&job("--lr 0.5"), &["the ranks differ"]);
    assert_failed(&job("--model cnn"), &["others differ"]);
}

#[test]
fn a_killed_rank_ends_the_job_and_an_interrupted_one_has_it_saved() {
    for (signal, words) in [("KILL", "signal"), ("INT", "and saved"), ("TERM", "and saved")] {
        let scratch = Scratch::new();
        let train = "train --epochs 100000 --out run";
        let signaller = format!("(until [ -f run/metrics.csv ]; do sleep 0.1; done; kill -{signal} $$) &");
        std::fs::write(scratch.path("rank.sh"), format!("{signaller}\nexec \"$1\" {train}")).unwrap();
        let output = mpirun(&scratch, &format!("-n 1 @ {train} : -n 1 sh rank.sh @"));
        let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(!output.status.success() && printed.contains(words), "{printed}");
        let steps = saved_step(&scratch, "run") + 2;
        assert_eq!(
            number(&scratch.json(&format!("train --resume --steps {steps} --out run")).pop().unwrap(), "step"),
            steps as f64
        );
    }
}

#[test]
fn a_wrapped_optimiser_keeps_the_ranks_identical() {
    let this = std::env::current_exe().unwrap();
    let printed = succeeded(mpirun(&Scratch::new(), &format!("-n 2 {} --ignored mpi::one_rank", this.display())));
    assert_eq!(printed.matches("1 passed").count(), 2, "{printed}");
}

#[test]
#[ignore = "the test above runs it under mpirun"]
fn one_rank() -> tilegrad::Result<()> {
    distributed::run(|world| {
        let device = Device::gpu()?;
        let rank = world.rank() as f32;
        // The large one has a buffer to itself. Only rank 1 uses `rare`, and no rank uses `unused`.
        let param = |len| Tensor::full([len], 1.0 + rank, &device).map(|ones| Param::new(&ones));
        let params @ [small, large, rare, unused] = &[param(100)?, param(9 << 20)?, param(1)?, param(1)?];
        let mut sgd = DataParallel::new(Sgd::new(params.clone(), 1.0).weight_decay(0.5), params.clone(), world)?;
        let mut loss = (small.value().sum(..)? + large.value().sum(..)?)?.mul(4.0 + 4.0 * rank)?;
        if world.rank() == 1 {
            loss = loss.add(rare.value().sum(..))?;
        }
        sgd.set_weight([3.0, 1.0][world.rank()]);
        sgd.step(&loss.backward()?)?;
        // From rank 0's ones, less the decay and the weighted mean of 4 and 8, or of 0 and 1.
        for (param, value) in [(small, -4.5), (large, -4.5), (rare, 0.25), (unused, 1.0)] {
            assert!(param.value().to_vec::<f32>()?.iter().all(|&x| x == value), "{value}");
        }
        assert_eq!((world.traffic().buffers, world.traffic().bytes), (3, 4 * (101 + (9 << 20))));

        device.set_seed(world.rank() as u64);
        for step in 0..50 {
            let idle = step % 7 == 0 && world.rank() == 1;
            sgd.set_weight(if idle { 0.0 } else { 1.0 + f64::from(rank) });
            let loss = small.value().mul(Tensor::randn([100], &device)?)?.tanh()?.mean(..)?;
            sgd.step(&if idle { Gradients::default() } else { loss.backward()? })?;
        }
        let own: Vec<f64> = small.value().to_vec::<f32>()?.into_iter().map(|x| x.to_bits().into()).collect();
        let mut sums = own.clone();
        world.sum(&mut sums)?;
        assert!(own.iter().zip(sums).all(|(own, sum)| 2.0 * own == sum) && own[0] != own[1]);
        Ok(())
    })
}

#[test]
fn preferences_and_rewards_belong_to_the_whole_step() {
    let scratch = crate::methods::workspace();
    let job = "finetune --model llama --device cpu --validation 1 --lora 2 --optimizer sgd --lr 0.05 --batch 5 --epochs 2 --json";
    for method in crate::methods::METHODS {
        let alone = scratch.json(&format!("{job} {method} --overwrite --out alone").replace(" --json", "")).remove(1);
        let together =
            json_lines(&succeeded(mpirun(&scratch, &format!("-n 3 @ {job} {method} --overwrite --out together"))))
                .remove(1);
        assert!(crate::methods::adapters_differ_by(&scratch, ["alone", "together"]) < 2e-6, "{method}");
        for key in
            ["loss", "margin", "kl", "reward", "validation_margin"].into_iter().filter(|key| alone[key].is_number())
        {
            assert!((number(&alone, key) - number(&together, key)).abs() < 1e-5, "{key}: {alone} {together}");
        }
    }
    // Only the last rank's reward fails, and the first rank saves.
    let failing = format!("{job} --data grpo.jsonl --tokens 2 --out failed --reward-command");
    scratch.write("good.sh", "#!/bin/sh\nwhile read -r line; do echo 1; done");
    std::fs::set_permissions(scratch.path("good.sh"), std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    assert_failed(
        &mpirun(&scratch, &format!("-n 1 @ {failing} ./good.sh : -n 1 @ {failing} false")),
        &["--reward-command ended"],
    );
    assert_eq!(saved_step(&scratch, "failed"), 0);
}

"""Validate a dataset, train with several learning rates, and test the best run, through `mlt_mm.apis`.

python examples/sweep_learning_rate.py custom/classification photos --learning-rates 1e-4 3e-4 1e-3
"""

import argparse
import sys
from pathlib import Path

from mlt_mm.apis import check_dataset, test_model, train_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("config", help="a config file, or the name of a shipped config")
    parser.add_argument("data_root", type=Path)
    parser.add_argument("--learning-rates", nargs="+", type=float, default=[1e-4, 3e-4, 1e-3])
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--pretrained", default="none", help="a checkpoint (default: random weights)")
    parser.add_argument("--metric", default="accuracy/top1", help="the validation metric to maximize")
    parser.add_argument("--work-dir", type=Path, default=Path("work_dirs/sweep"))
    args = parser.parse_args()

    report = check_dataset(args.config, data_root=args.data_root, work_dir=args.work_dir)
    if report.problems:
        sys.exit("\n".join(report.problems))
    print(report.format_class_counts())

    results = {}
    for learning_rate in args.learning_rates:
        results[learning_rate] = train_model(
            args.config,
            data_root=args.data_root,
            work_dir=args.work_dir / f"lr_{learning_rate}",
            pretrained=args.pretrained,
            cfg_options={
                "optim_wrapper.optimizer.lr": learning_rate,
                "train_cfg.max_epochs": args.epochs,
                "randomness.seed": 0,
            },
        )

    best_learning_rate, best_result = max(results.items(), key=lambda item: item[1].metrics[args.metric])
    if best_result.checkpoint is None:
        parser.error(f"{args.config} saves no checkpoint")
    metrics = test_model(
        args.config,
        best_result.checkpoint,
        data_root=args.data_root,
        work_dir=args.work_dir / "test",
        show_dir=args.work_dir / "visualizations",
    )
    print(f"Best learning rate: {best_learning_rate}, with {args.metric} = {metrics[args.metric]:.2f}")


if __name__ == "__main__":
    main()

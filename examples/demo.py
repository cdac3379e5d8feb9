"""The shipped model beside River's forest on two real streams that River bundles."""

import time

from river import datasets, evaluate, forest, metrics

from tfmcache import StreamClassifier

print(f"{'stream':<15}{'learner':<22}{'accuracy':>9}{'seconds':>9}")
for dataset in (datasets.Phishing(), datasets.ImageSegments()):
    for name, model in {
        "tfmcache": StreamClassifier(),
        "River ARF, 10 trees": forest.ARFClassifier(seed=1),
    }.items():
        started = time.perf_counter()
        accuracy = evaluate.progressive_val_score(dataset, model, metrics.Accuracy()).get()
        print(f"{type(dataset).__name__:<15}{name:<22}{accuracy:>9.3f}{time.perf_counter() - started:>9.1f}")

# python tools/eval_classifier.py data=novel_classes/ method=prototypical
defaults: [classifiers, _self_]

episodes: 1000
ways: 5
shots: [1, 5]
queries: 15
balance: balanced
unlabelled: 0
all_way: false
draws: 10

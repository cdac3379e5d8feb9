# SMS spam from its raw text, against River's naive Bayes over its settings.
learners: [tfmcache_dicts, naive_bayes, majority]
streams: [sms_spam]
vary: {kind: [MultinomialNB, BernoulliNB, ComplementNB], alpha: [0.01, 0.1, 0.3, 1.0], tfidf: [false, true]}
reports:
  text: {kind: summary, metrics: [accuracy, balanced_accuracy, roc_auc, log_loss]}

package verify

// WithAnyDriftJudged returns options under which the least drift of the logits must be explained.
func WithAnyDriftJudged(o Options) Options {
	o.noDrift = true
	return o
}

// WithWeightLimit returns options under which only so many bytes of weights are on the device at once.
func WithWeightLimit(o Options, bytes int64) Options {
	o.weightLimit = bytes
	return o
}

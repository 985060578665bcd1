package verify

// WithWeightLimit returns options under which only so many bytes of weights are on the device at once.
func WithWeightLimit(o Options, bytes int64) Options {
	o.weightLimit = bytes
	return o
}

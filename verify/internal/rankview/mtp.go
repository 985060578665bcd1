package rankview

// MTPRanks is verify.MTPRanks in the form of Ranks.
type MTPRanks interface {
	Ranks
	MTP(layer int) (MTP, error)
}

// MTP is verify.MTP with the embedding's shards joined.
type MTP struct {
	Embedding Weight
	Ranks     []Share
}

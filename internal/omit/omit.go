// Package omit names the rules of layouts.Omission that several packages give or look for.
// They appear in the JSON output, so their text must stay as it is.
package omit

// The rules by which something stored is left out of the model.
const (
	OptimizerState    = "optimizer state"
	TrainingState     = "other training state"
	RecomputedBuffer  = "buffer that is computed again"
	VocabularyPadding = "vocabulary padding"
)

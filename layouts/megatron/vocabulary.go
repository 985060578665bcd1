package megatron

import (
	"cmp"
	"encoding/json"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
)

// note is what moeckpt.json keeps for us.
type note struct {
	// VocabAtMost is set if the true vocabulary was unknown. Rows past it are padding that we added.
	VocabAtMost int `json:"vocab_at_most"`
}

func noteFor(spec *model.Spec) json.RawMessage {
	if !spec.VocabPadded {
		return nil
	}
	text, _ := json.Marshal(note{spec.Vocab}) // an int cannot fail
	return text
}

// settleVocabulary decides how many of the stored rows are tokens: the larger of what the args and
// the config claim, if the rows exist. Megatron saves vocab_size unchecked, and most tokenizers ignore it.
func (r *reading) settleVocabulary(rows int, hints layouts.Hints) {
	a, spec := r.args, r.spec
	if padded := a.values["padded_vocab_size"]; r.kind != kindDist && a.on("padded_vocab_size") && padded != rows {
		r.warnf("padded_vocab_size is %s, but the ranks hold %d rows, which win", show(padded), rows)
	}
	recorded, _ := a.values["vocab_size"].(int)
	if a.on("vocab_size") && (recorded < 1 || recorded > rows) {
		r.warnf("the checkpoint's vocab_size of %s is ignored, since its embedding has %d rows", show(a.values["vocab_size"]), rows)
		recorded = 0
	}
	var noted note
	if json.Unmarshal(hints.Note, &noted) != nil || noted.VocabAtMost < 1 || noted.VocabAtMost > rows {
		noted.VocabAtMost = 0
	}
	claimed := 0
	if hint := hints.Spec; hint != nil && !hint.VocabPadded && (hint.Vocab != noted.VocabAtMost || recorded > 0) {
		claimed = hint.Vocab
	}
	spec.Vocab = max(recorded, pick(claimed <= rows, claimed, 0))
	step := a.size("make_vocab_size_divisible_by", defaultVocabMultiple, maxSize) * a.size("tensor_model_parallel_size", 1, maxSize)
	switch {
	case spec.Vocab == 0:
		spec.Vocab, spec.VocabPadded = cmp.Or(noted.VocabAtMost, rows), true
		r.warnf("the checkpoint does not record the true vocabulary size, so all %d rows are kept, padding included; a --config whose vocab_size fits removes it", spec.Vocab)
	case recorded > 0 && claimed > 0 && recorded != claimed:
		r.warnf("vocab_size is %d in the checkpoint and %d in the config; %d of the %d stored rows are taken as tokens", recorded, claimed, spec.Vocab, rows)
	case recorded == 0 && rows-spec.Vocab >= step && noted.VocabAtMost == 0:
		r.warnf("the embedding has %d rows, more than padding the config's vocab_size of %d explains; the rest are taken as padding", rows, spec.Vocab)
	}
}

package megatron

import (
	"cmp"

	"github.com/moeckpt/moeckpt/internal/omit"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/disk"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/tensor"
)

func init() { args.Map("vocab_size padded_vocab_size") }

// settleVocabulary decides how many of the stored rows are tokens: the larger of what the args and
// the config claim, if the rows exist. Megatron saves vocab_size unchecked, and most tokenizers ignore it.
func (r *reading) settleVocabulary(rows int, hints layouts.Hints) {
	a, spec := r.Args, r.spec
	if padded := a.Values["padded_vocab_size"]; !r.layout.dist && a.On("padded_vocab_size") && padded != rows {
		r.Warnf("padded_vocab_size is %s, but the ranks hold %d rows, which win", args.Show(padded), rows)
	}
	recorded, _ := a.Values["vocab_size"].(int)
	if a.On("vocab_size") && (recorded < 1 || recorded > rows) {
		r.Warnf("the checkpoint's vocab_size of %s is ignored, since its embedding has %d rows", args.Show(a.Values["vocab_size"]), rows)
		recorded = 0
	}
	noted := readNote(hints.Note)
	if noted.VocabAtMost < 1 || noted.VocabAtMost > rows {
		noted.VocabAtMost = 0
	}
	claimed := 0
	if hint := hints.Spec; hint != nil && !hint.VocabPadded && (hint.Vocab != noted.VocabAtMost || recorded > 0) {
		claimed = hint.Vocab
	}
	spec.Vocab = max(recorded, cond.Pick(claimed <= rows, claimed, 0))
	step := a.Size("make_vocab_size_divisible_by", defaultVocabMultiple, args.MaxSize) * a.Size("tensor_model_parallel_size", 1, args.MaxSize)
	switch {
	case spec.Vocab == 0:
		spec.Vocab, spec.VocabPadded = cmp.Or(noted.VocabAtMost, rows), true
		r.Warnf("the checkpoint does not record the true vocabulary size, so all %d rows are kept, padding included; a --config whose vocab_size fits removes it", spec.Vocab)
	case recorded > 0 && claimed > 0 && recorded != claimed:
		r.Warnf("vocab_size is %d in the checkpoint and %d in the config; %d of the %d stored rows are taken as tokens", recorded, claimed, spec.Vocab, rows)
	case recorded == 0 && rows-spec.Vocab >= step && noted.VocabAtMost == 0:
		r.Warnf("the embedding has %d rows, more than padding the config's vocab_size of %d explains; the rest are taken as padding", rows, spec.Vocab)
	}
}

// paddingOmitted accounts for the rows that are no tokens.
func paddingOmitted(m *model.Model) (omitted []layouts.Omission) {
	for _, end := range []struct {
		role model.Role
		name string
	}{{model.Embedding, disk.EmbeddingName}, {model.Head, disk.HeadName}} {
		if rows := m.Padding[end.role]; rows != nil {
			size := tensor.Info{DType: rows.DType(), Shape: rows.Shape()}.Size()
			omitted = append(omitted, layouts.Omission{Rule: omit.VocabularyPadding, Name: end.name, Bytes: size})
		}
	}
	return omitted
}

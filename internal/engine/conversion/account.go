package conversion

import (
	"fmt"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/engine/edit"
	"github.com/moeckpt/moeckpt/internal/omit"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
)

// Carried names the tensors that lie outside the architecture.
func (c *Conversion) Carried() []string {
	if c.model.Spec != nil {
		return c.model.Carried
	}
	return c.Output.Aside
}

// Quantised lists the matrices that the plan encodes.
func (c *Conversion) Quantised() []model.QuantisedMatrix { return c.model.Matrices }

// Edits describes each edit.
func (c *Conversion) Edits() (notes []string) {
	if c.replacedDType != 0 {
		notes = append(notes, "took the optimizer's float32 master weights")
	}
	for _, note := range c.model.Notes {
		if c.Output.Lossy { // The edit may be exact, but the layout's reading of it is not.
			note = strings.TrimSuffix(note, edit.UnchangedSuffix)
		}
		notes = append(notes, note)
	}
	return notes
}

// Warnings returns those that are known before anything is written.
func (c *Conversion) Warnings() []string {
	warnings := slices.Concat(c.source.Warnings, c.model.Lossy, c.Output.Warnings)
	if c.source.OwnConfigWins() {
		warnings = append(warnings, fmt.Sprintf("%s has a config.json of its own, which wins over that of --config", c.source.Path))
	}
	if rows := c.manifest.PaddedVocab; rows > 0 {
		warnings = append(warnings, fmt.Sprintf("the exported vocab_size of %d may count padding rows; --config gives the true one", rows))
	}
	return warnings
}

// Omitted lists all that the source stores and the output does not. It leaves off the
// padding rows and the training state that the output keeps.
func (c *Conversion) Omitted() (omitted []layouts.Omission) {
	var stored, kept int64
	for role, rows := range c.source.Model.Padding {
		if written := c.Output.Extra[model.PaddingName(role)]; written != nil {
			stored, kept = int64(rows.Shape()[0]), int64(min(rows.Shape()[0], written.Shape()[0]))
		}
	}
	for _, o := range c.source.Omitted {
		if c.Training != nil && (o.Optimizer || slices.Contains(c.source.Optimizer.Covers, o.Rule)) || c.rewrites(o) {
			continue
		}
		if o.Rule == omit.VocabularyPadding && kept > 0 {
			if o.Bytes = o.Bytes / stored * (stored - kept); o.Bytes == 0 {
				continue
			}
		}
		omitted = append(omitted, o)
	}
	return append(omitted, c.model.Dropped...)
}

// rewrites reports whether the output has its own version of a trainer's file, such as Megatron-Bridge's run_config.yaml.
func (c *Conversion) rewrites(o layouts.Omission) bool {
	return o.Rule == omit.TrainingState && !c.target.Traits().Published &&
		slices.ContainsFunc(c.Output.Files, func(f shard.File) bool { return strings.HasSuffix(f.Path, "/"+o.Name) })
}

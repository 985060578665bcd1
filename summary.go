package moeckpt

import (
	"fmt"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify"
)

// Summary says what was written or, in a dry run, what would be.
type Summary struct {
	// Source is nil for Synth.
	Source      *Description `json:"source,omitempty"`
	Destination Description  `json:"destination"`
	// Files and Bytes cover the whole output, whichever part this process wrote.
	Files []FileSize `json:"files"`
	Bytes int64      `json:"bytes"`
	// Carried names the tensors that lie outside the architecture and were kept as they are.
	Carried []string `json:"carried"`
	// Omitted lists all that the source stores and the output does not.
	Omitted []layouts.Omission `json:"omitted"`
	// Rules says which rule of a rule file took each tensor.
	Rules    map[string]string `json:"rules,omitempty"`
	Edits    []string          `json:"edits,omitempty"`
	Warnings []string          `json:"warnings"`

	DryRun bool `json:"dry_run"`
	// Written counts the bytes of tensors that this process wrote, in Seconds.
	Written int64   `json:"written"`
	Seconds float64 `json:"seconds"`
	// Part is "I/N" if the run is shared. Waiting lists the parts that have not finished.
	Part    string `json:"part,omitempty"`
	Waiting []int  `json:"waiting,omitempty"`
	// Published says that the destination is complete.
	Published    bool           `json:"published"`
	Verification *verify.Report `json:"verification,omitempty"`
}

// Description says where a checkpoint is and what form it has.
type Description struct {
	Path   string `json:"path"`
	Layout string `json:"layout"`
	// Family is the model_type, if it is known.
	Family  string          `json:"family,omitempty"`
	Grid    layouts.Grid    `json:"grid"`
	Dialect layouts.Dialect `json:"dialect"`
}

// FileSize is one file of an output.
type FileSize struct {
	Path string `json:"path"`
	Size int64  `json:"size"`
}

func (c *Checkpoint) describe() Description {
	d := Description{Path: c.Path, Layout: c.Layout, Grid: c.Grid, Dialect: c.Dialect}
	if c.Model.Config != nil {
		d.Family = c.Model.Config.Family()
	}
	return d
}

func (c *conversion) summarise(dst string) *Summary {
	source := c.source.describe()
	s := &Summary{
		Source:      &source,
		Destination: Description{dst, c.target.Name(), source.Family, c.output.Grid, c.output.Dialect},
		Carried:     c.output.Aside,
		Omitted:     slices.Concat(c.omittedOfSource(), c.model.dropped),
		Rules:       c.output.Rules,
		Warnings:    distinct(slices.Concat(c.source.Warnings, c.model.lossy, c.output.Warnings)),
	}
	for _, note := range c.model.notes {
		if c.output.Lossy { // The edit may be exact, but the layout's reading of it is not.
			note = strings.TrimSuffix(note, unchangedSuffix)
		}
		s.Edits = append(s.Edits, note)
	}
	if o := c.options; o.Config != "" && c.source.layout.Traits().Published && c.source.dir.Has("config.json") {
		s.Warnings = append(s.Warnings, fmt.Sprintf("%s has a config.json of its own, which wins over that of --config", c.source.Path))
	}
	if rows := c.manifest.PaddedVocab; rows > 0 {
		s.Warnings = append(s.Warnings, fmt.Sprintf("the exported vocab_size of %d may count padding rows; --config gives the true one", rows))
	}
	if c.model.Spec != nil {
		s.Carried = c.model.Carried
	}
	return s
}

// omittedOfSource takes the padding rows that the output keeps off the list of what the source's model leaves out.
func (c *conversion) omittedOfSource() (omitted []layouts.Omission) {
	var stored, kept int64
	for role, rows := range c.source.Model.Padding {
		if written := c.output.Extra[model.Param{Role: role}.String()+" padding"]; written != nil {
			stored, kept = int64(rows.Shape()[0]), int64(min(rows.Shape()[0], written.Shape()[0]))
		}
	}
	for _, o := range c.source.Omitted {
		if o.Rule == "vocabulary padding" && kept > 0 {
			if o.Bytes = o.Bytes / stored * (stored - kept); o.Bytes == 0 {
				continue
			}
		}
		omitted = append(omitted, o)
	}
	return omitted
}

// distinct keeps the first of each text.
func distinct(texts []string) (kept []string) {
	for _, text := range texts {
		if !slices.Contains(kept, text) {
			kept = append(kept, text)
		}
	}
	return kept
}

func orEmpty[T any](list []T) []T {
	if list == nil {
		return []T{}
	}
	return list
}

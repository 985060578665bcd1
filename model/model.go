package model

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/shard"
)

// Model is an architecture with the values of its parameters. Edits return a new Model whose
// values are views of the old ones.
type Model struct {
	// Spec is nil for a plain state dict, in which every tensor is carried.
	Spec *Spec
	// Config is the Hugging Face config that says what Spec says, or nil if none is known.
	Config *Config
	// Values holds each parameter of Spec under its Param's name, and each carried tensor under its own.
	Values shard.Values
	// Carried names, in order, the tensors that lie outside Spec.
	Carried []string
	// Padding holds the rows that a training layout stores after the vocabulary, for the Embedding and
	// the Head. They are no tokens, but the framework trains them and its loss counts them.
	Padding map[Role]shard.Value
	// Copies tells of the Hugging Face tensors that repeat the Embedding or the Head.
	Copies Copies
	// StackedMTP says that the MTP layers came with stacked experts, in a family that may publish them singly.
	StackedMTP bool
	// Unknown names, by their config keys, the settings that the source could not record and nobody
	// supplied. Spec holds placeholders for them.
	Unknown []string
}

// Require fails if a setting is unknown, other than those that the caller has no use for.
func (m *Model) Require(unneeded ...string) error {
	missing := slices.DeleteFunc(slices.Clone(m.Unknown), func(key string) bool { return slices.Contains(unneeded, key) })
	if len(missing) > 0 {
		return fmt.Errorf("the source does not record %s; give the model's Hugging Face config with --config", strings.Join(missing, ", "))
	}
	return nil
}

// clone returns a copy whose Values and Carried may be changed.
func (m *Model) clone() *Model {
	clone := *m
	clone.Values, clone.Carried = maps.Clone(m.Values), slices.Clone(m.Carried)
	return &clone
}

// reshape gives a clone another architecture. It forgets the parameters that spec lacks, and keeps
// the Config in step, or sets it to nil if its family cannot describe spec.
func (m *Model) reshape(spec *Spec) error {
	if err := spec.Normalise(); err != nil {
		return err
	}
	states := States()
	for p := range m.Spec.Params() {
		if !spec.Has(p) {
			for _, p.State = range states {
				delete(m.Values, p.String())
			}
		}
	}
	if m.Spec = spec; m.Config != nil {
		m.Config, _ = ConfigFor(spec, m.Config)
	}
	return nil
}

package model

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/moeckpt/moeckpt/internal/lists"
)

// This file chooses a family for an architecture that comes without a config.

// A fit is a family that can describe an architecture, with its config for it.
type fit struct {
	family Family
	config *Config
}

// hasVocabulary reports whether a vocabulary is that of the family's published models, give or take its padding.
func (f *Family) hasVocabulary(vocab int) bool { return f.vocabularyGap(vocab) < 0.01 }

func (f *Family) vocabularyGap(vocab int) float64 {
	usual, _ := asFloat(f.defaults.Value("vocab_size"))
	return math.Abs(usual/float64(vocab) - 1)
}

// newConfig returns a config of the first family that can describe spec, or of one that outranks it.
func newConfig(spec *Spec) (*Config, error) {
	fits, err := fitsOf(spec, func(f *Family) bool { return f.hasVocabulary(spec.Vocab) })
	if err != nil {
		return nil, err
	}
	if likely := likeliest(fits, spec); likely.family.outranks == fits[0].family.Name && likely.family.hasVocabulary(spec.Vocab) {
		return likely.config, nil
	}
	return fits[0].config, nil
}

func likeliest(fits []fit, spec *Spec) fit {
	return slices.MinFunc(fits, func(a, b fit) int {
		return cmp.Compare(a.family.vocabularyGap(spec.Vocab), b.family.vocabularyGap(spec.Vocab))
	})
}

// OtherFamilies names the families that could describe the config's model too, under other keys or tensor
// names. It names none if the vocabulary speaks for the config's own.
func (c *Config) OtherFamilies() (names []string) {
	spec, err := c.Spec()
	if err != nil {
		return nil
	}
	fits, err := fitsOf(spec, func(*Family) bool { return true })
	if err != nil {
		return nil
	}
	if likely := likeliest(fits, spec); likely.family.Name == c.Family() && likely.family.hasVocabulary(spec.Vocab) {
		return nil
	}
	return slices.DeleteFunc(lists.Convert(fits, func(f fit) string { return f.family.Name }), func(name string) bool { return name == c.Family() })
}

// fitsOf returns the text families that can describe spec, by precedence. A family of MoE models
// describes a dense one only if no family of dense models can. After the first, only those that matter are tried.
func fitsOf(spec *Spec, matters func(*Family) bool) ([]fit, error) {
	dense := !slices.ContainsFunc(spec.Layers, func(l Layer) bool { return moeDef.in(&l) })
	var fits, fallbacks []fit
	var misses []miss
	for _, family := range byPrecedence() {
		if family.TextType != "" || fits != nil && !matters(&family) {
			continue
		}
		config := family.write(spec, nil)
		written, err := config.Spec()
		if err != nil {
			continue
		}
		if !spec.Equal(written) {
			misses = append(misses, miss{family.Name, written})
		} else if blueprint, _ := family.read(config); dense && moeDef.in(&blueprint.Layer) {
			fallbacks = append(fallbacks, fit{family, config})
		} else {
			fits = append(fits, fit{family, config})
		}
	}
	if fits == nil {
		fits = fallbacks
	}
	if fits == nil {
		return nil, &noFamilyFits{spec, misses}
	}
	return fits, nil
}

// A miss is a family that cannot describe an architecture, with the one that it described instead.
type miss struct {
	family  string
	written *Spec
}

// noFamilyFits finds the nearest family only when its text is asked for, since many callers can do without a config.
type noFamilyFits struct {
	spec   *Spec
	misses []miss
}

func (e *noFamilyFits) Error() string {
	nearest, fewest := "", math.MaxInt
	for _, m := range e.misses {
		if differences := e.spec.Differences(m.written); len(differences) < fewest {
			nearest, fewest = fmt.Sprintf(" (%s is the nearest, but %s)", m.family, differences[0]), len(differences)
		}
	}
	return "the architecture fits no known family" + nearest + "; give the model's Hugging Face config with --config"
}

func (*noFamilyFits) Unwrap() error { return ErrUnknownFamily }

package model

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/display"
	"github.com/moeckpt/moeckpt/internal/schemes"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// QuantiseLike gives each tensor the format and the type that it has in a release of the same architecture,
// but for the matrices that match a glob in keep. A tile of weights that has not changed keeps its bytes.
func (m *Model) QuantiseLike(release *Model, keep []string) (*QuantisedModel, error) {
	stored, err := release.storedMatrices()
	if err != nil {
		return nil, err
	} else if len(stored) == 0 {
		return nil, errors.New("its weights are not quantised")
	}
	theirs, err := release.decoded()
	if err != nil {
		return nil, err
	}
	q, err := m.newQuantiser(keep)
	if err != nil {
		return nil, err
	}
	earlier, err := release.encodingsOf(stored)
	if err != nil {
		return nil, err
	}
	var kept []string
	for _, w := range q.weights {
		own, like, e := q.Values[w.key], theirs.Values[w.key], earlier[w.key]
		switch {
		case like == nil && w.projection:
			return nil, fmt.Errorf("it has no %s, so it is not this model's base", w.name)
		case e != nil && !like.Shape().Equal(own.Shape()):
			return nil, fmt.Errorf("its %s has shape %v and not %v, so it is not this model's base", w.name, like.Shape(), own.Shape())
		case e != nil && w.kept:
			kept = append(kept, w.module())
		case e != nil:
			e.Matrix, w.encoding = own, e
		case like != nil && isWideFloat(own.DType()) && isWideFloat(like.DType()) && !isSelection(w.key):
			q.Values[w.key] = shard.Cast(own, like.DType())
		}
	}
	q.Config = q.withOwnDType().withQuantisationOf(release.Config, slices.Compact(kept))
	q.copyCalibration(release)
	return q.encode()
}

func isWideFloat(dtype tensor.DType) bool { return dtype.IsFloat() && dtype.Size() > 1 }

// encodingsOf returns, by key, how to encode a successor of each stored matrix.
func (m *Model) encodingsOf(stored []storedMatrix) (map[string]*shard.Encoding, error) {
	encodings, variants := map[string]*shard.Encoding{}, map[schemes.Scheme]schemes.Scheme{}
	for _, s := range stored {
		parts, err := m.partsOf(s)
		if err != nil {
			return nil, err
		}
		e := &shard.Encoding{Scheme: s.scheme, Earlier: parts}
		if variant, ok := s.scheme.(schemes.Variant); ok && variants[s.scheme] == nil {
			const sampleRows = 64
			codes := e.Earlier[0]
			sample := tensor.NewBlock(codes.DType(), tensor.Shape{min(codes.Shape()[0], sampleRows), codes.Shape()[1]})
			if err := codes.Read(tensor.Whole(sample.Shape), sample); err != nil {
				return nil, err
			}
			variants[s.scheme] = variant.Like(sample.Data)
		}
		e.Scheme, encodings[s.key] = cmp.Or(variants[s.scheme], s.scheme), e
	}
	return encodings, nil
}

// withQuantisationOf returns the config with the keys that describe a release's formats, each where the
// release has it, and with more modules left unquantised.
func (c *Config) withQuantisationOf(release *Config, plainModules []string) *Config {
	edited, release := c.edit(), release.edit()
	for _, key := range quantisationKeys {
		if release.root.Has(key) {
			edited.root.Set(key, release.root.Value(key))
		}
		if release.text() != release.root && release.text().Has(key) {
			edited.text().Set(key, release.text().Value(key))
		}
	}
	for _, key := range quantisationKeys {
		schemes.Ignore(edited.root.Child(key), plainModules)
		if edited.text() != edited.root {
			schemes.Ignore(edited.text().Child(key), plainModules)
		}
	}
	return edited
}

// copyCalibration takes the release's scales of activations, which its config promises.
func (q *quantiser) copyCalibration(release *Model) {
	plain := map[string]bool{}
	for _, w := range q.weights {
		plain[w.module()] = w.encoding == nil
	}
	copied := 0
	for _, name := range release.Carried {
		leaf := path.Ext(name)
		unneeded := plain[strings.TrimSuffix(name, leaf)] && strings.HasPrefix(leaf, ".input_")
		if schemes.IsCalibration(name) && q.Values[name] == nil && !unneeded {
			q.Values[name], q.Carried = release.Values[name], append(q.Carried, name)
			copied++
		}
	}
	if copied > 0 {
		q.warnf("%s of activations or the KV cache are copied from the release: they were calibrated on its weights, and not on these",
			display.Count(copied, "scale"))
	}
}

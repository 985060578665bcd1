package model

import (
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/internal/schemes"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// QuantisedModel is a model whose projections were given a number format.
type QuantisedModel struct {
	*Model
	// Matrices lists those that are encoded as they are read. It is empty if all were in the format already.
	Matrices []QuantisedMatrix
	// SplitsExperts says that only some of a layer's routed experts are quantised, so that they cannot be stacked.
	SplitsExperts bool
	Warnings      []string
}

// QuantisedMatrix is a matrix with its Hugging Face name, and its kind: its role, or else its module's last name.
type QuantisedMatrix struct {
	Name, Kind string
	*shard.Encoding
}

// Quantise stores the projections in the format that --quantize names, but for those that match a glob in keep.
// In a family that is not known they are found by their usual names. fp8 has scales that are powers of two if
// the config says scale_fmt ue8m0.
func (m *Model) Quantise(format string, keep []string) (*QuantisedModel, error) {
	recipe, err := schemes.RecipeOf(format)
	if err != nil {
		return nil, err
	}
	if format == "fp8" {
		recipe = schemes.UsualFP8(m.Config.section(quantisationKey)).Recipe()
	}
	if len(keep) == 0 && m.isAllIn(recipe.Scheme) {
		return &QuantisedModel{Model: m}, nil // encoding again could only lose
	}
	q, err := m.newQuantiser(keep)
	if err != nil {
		return nil, err
	}
	onlyExperts := format == "mxfp4" && q.names.Experts == Interleaved
	if onlyExperts {
		recipe = schemes.StackedMXFP4
	} else if recipe.WeightOnly {
		q.warnf("%v is written for the weights only: quantised activations need scales that only calibration on data can give", recipe.Scheme)
	}
	var plain []string
	for _, w := range q.weights {
		switch shape := q.Values[w.key].Shape(); {
		case w.projection && !w.kept && w.grouped && slices.ContainsFunc(recipe.Scheme.Parts(), schemes.Part.Global):
			plain = append(plain, w.module())
			q.warnf("%s stays unquantised: %v cannot hold rows that are grouped by head", path.Ext(w.module())[1:], recipe.Scheme)
		case w.projection && !w.kept && (!onlyExperts || w.param.Role.OfExpert()):
			w.encoding = &shard.Encoding{Scheme: recipe.Scheme, Matrix: q.Values[w.key]}
		case w.param.Role.Class() == ClassSelection:
			q.Values[w.key] = shard.Cast(q.Values[w.key], tensor.F32)
		case w.param.Role == Embedding || w.param.Role == Head:
		case len(shape) == 2 && (w.projection || w.param.Role.Class() == ClassMatrix || w.param.Role == "" && strings.HasSuffix(w.name, ".weight")):
			plain = append(plain, w.module())
		case len(shape) == 3 && m.Spec == nil && w.kept:
			plain = append(plain, w.module())
		case len(shape) == 3 && m.Spec == nil && slices.Min(shape) > 1 && expertModule.MatchString(w.name):
			return nil, fmt.Errorf("%s: stacked experts can be quantised only in a known family, which says how they lie; --keep leaves them as they are", w.name)
		}
	}
	if head := strings.TrimSuffix(q.headName(), ".weight"); !slices.Contains(plain, head) {
		plain = slices.Insert(plain, 0, head) // Loaders must be told of it even if it is tied.
	}
	q.Config.root.Set(quantisationKey, recipe.Config(slices.Compact(plain)))
	return q.encode()
}

var expertModule = regexp.MustCompile(`experts\.|moe\.`)

// isAllIn reports whether some tensors are quantised, and all of those in one scheme.
func (m *Model) isAllIn(scheme schemes.Scheme) bool {
	stored, err := m.storedMatrices()
	if f, ok := scheme.(schemes.FP8); ok && f.Maker == schemes.Original && len(stored) > 0 {
		f.Maker = schemes.DeepSeekV4 // the same format under another name
		if !slices.ContainsFunc(stored, func(s storedMatrix) bool { return s.scheme != f }) {
			return true
		}
	}
	return err == nil && len(stored) > 0 && !slices.ContainsFunc(stored, func(s storedMatrix) bool { return s.scheme != scheme })
}

// quantiser is a decoded copy of a model, on its way to being encoded.
type quantiser struct {
	QuantisedModel
	names   Names
	weights []*weight
}

func (q *quantiser) warnf(format string, args ...any) {
	q.Warnings = append(q.Warnings, fmt.Sprintf(format, args...))
}

func (m *Model) newQuantiser(keep []string) (*quantiser, error) {
	plain, err := m.decoded()
	if err != nil {
		return nil, err
	}
	q := &quantiser{QuantisedModel: QuantisedModel{Model: plain.clone()}}
	if m.Spec != nil {
		if q.Config, err = ConfigFor(m.Spec, plain.Config); err != nil {
			return nil, err
		}
		q.names, _ = q.Config.Names() // ConfigFor has found the family
		if q.names = q.Published(q.names); q.names.SinglyIfQuantised {
			q.names.Experts = PerExpert
		}
	} else if q.Config == nil {
		return nil, errors.New("the model has no config in which to record its quantisation; give one with --config")
	} else if plain.Quantised() {
		return nil, errors.New("the model has quantised tensors that cannot be decoded")
	}
	q.Config, q.weights = q.withOwnDType().edit(), q.listWeights(q.names)
	return q, q.keep(keep)
}

// withOwnDType returns the config with the type of the embedding.
func (m *Model) withOwnDType() *Config {
	return m.Config.WithDType(dtypeOf(m.value(Param{Role: Embedding}, "")))
}

func (q *quantiser) headName() string {
	if q.Spec == nil {
		return "lm_head.weight"
	}
	return q.names.Of(q.Spec, Param{Role: Head})
}

// encode replaces each weight that has an encoding by its parts. Those that servers fuse share a global scale.
func (q *quantiser) encode() (*QuantisedModel, error) {
	type sharing struct {
		fused  string
		scheme schemes.Scheme
	}
	sharers := map[sharing][]*weight{}
	for _, w := range q.weights {
		if e := w.encoding; e != nil {
			if err := schemes.CheckShape(e.Scheme, e.Matrix.Shape()); err != nil {
				return nil, fmt.Errorf("%s: %w; --keep leaves a module unquantised", w.name, err)
			}
			key := sharing{w.fused, e.Scheme}
			sharers[key], q.Matrices = append(sharers[key], w), append(q.Matrices, QuantisedMatrix{w.name, w.kind(), e})
		}
	}
	if len(q.Matrices) == 0 {
		return nil, errors.New("nothing is left to quantise: no projection has a usual name, such as q_proj or down_proj, or --keep takes them all")
	}
	partsOf := map[string][]string{}
	for _, together := range sharers {
		for i, values := range shard.Encode(lists.Convert(together, func(w *weight) *shard.Encoding { return w.encoding })...) {
			w := together[i]
			delete(q.Values, w.key)
			partsOf[w.key] = partKeys(w.encoding.Scheme, w.key, w.param)
			for j, part := range w.encoding.Scheme.Parts() {
				if w.param.Role == "" { // A carried tensor has the shape in which it is written.
					values[j], _ = reshaped(values[j], part.Fold(values[j].Shape(), false))
				}
				q.Values[partsOf[w.key][j]] = values[j]
			}
		}
	}
	q.Carried = slices.Concat(lists.Convert(q.Carried, func(name string) []string {
		if parts := partsOf[name]; parts != nil {
			return parts
		}
		return []string{name}
	})...)
	return &q.QuantisedModel, nil
}

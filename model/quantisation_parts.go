package model

import (
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/internal/schemes"
	"github.com/moeckpt/moeckpt/tensor"
)

// isCarriedCodes knows codes by their type, by the name that a scheme of the config gives them, or by the
// other parts of any scheme.
func (m *Model) isCarriedCodes(set schemes.Set, name string) bool {
	if dtype := m.Values[name].DType(); dtype.IsFloat() {
		return dtype == tensor.F8E4M3 || dtype == tensor.F8E5M2
	}
	isCodes := func(s schemes.Scheme) bool {
		weight, named := s.Parts()[0].Weight(name)
		return named && s.Parts()[0].Accepts(m.Values[name].DType()) && strings.HasSuffix(weight, ".weight")
	}
	scheme, weight := m.carriedScheme(schemes.All(), name)
	lacks := func(part schemes.Part) bool { return !part.Accepts(dtypeOf(m.Values[part.Name(weight)])) }
	return slices.ContainsFunc(set, isCodes) || scheme != nil && !slices.ContainsFunc(scheme.Parts(), lacks)
}

// carriedScheme returns the scheme of which a carried tensor is the codes, and the name of their matrix.
func (m *Model) carriedScheme(set schemes.Set, codes string) (schemes.Scheme, string) {
	for _, candidate := range set {
		part := candidate.Parts()[0]
		if weight, named := part.Weight(codes); named && part.Accepts(m.Values[codes].DType()) {
			if scheme := set.Of(func(p schemes.Part) tensor.Info { return infoOf(m.Values[p.Name(weight)]) }); scheme != nil {
				return scheme, weight
			}
		}
	}
	return nil, ""
}

// storedMatrix is a quantised matrix. key is its name in Values once it is decoded, and parts are those of its parts.
type storedMatrix struct {
	scheme schemes.Scheme
	key    string
	parts  []string
}

// partKeys returns the names in Values of the parts of a parameter or, if p has no Role, of a carried tensor.
func partKeys(scheme schemes.Scheme, name string, p Param) []string {
	return lists.Convert(scheme.Parts(), func(part schemes.Part) string {
		if p.Role == "" {
			return part.Name(name)
		}
		return p.in(part).String()
	})
}

// storedMatrices lists the quantised matrices, whether or not all their parts are there.
func (m *Model) storedMatrices() (stored []storedMatrix, err error) {
	if !m.hasCodes() {
		return nil, nil
	}
	set, err := m.schemes()
	if err != nil {
		return nil, err
	}
	if m.Spec != nil {
		schemeOf := m.schemeFinder()
		for p := range m.Spec.Params() {
			if scheme, _ := schemeOf(p); scheme != nil { // The config has been read.
				stored = append(stored, storedMatrix{scheme, p.String(), partKeys(scheme, "", p)})
			}
		}
	}
	taken := map[string]bool{}
	for _, name := range m.Carried {
		if scheme, weight := m.carriedScheme(set, name); scheme != nil {
			stored = append(stored, storedMatrix{scheme, weight, partKeys(scheme, weight, Param{})})
			for _, part := range stored[len(stored)-1].parts {
				taken[part] = true
			}
		}
	}
	for _, name := range m.Carried {
		if !taken[name] && m.isCarriedCodes(set, name) { // codes without their scales
			scheme := set[max(0, slices.IndexFunc(set, func(s schemes.Scheme) bool { return s.Parts()[0].Accepts(m.Values[name].DType()) }))]
			weight, _ := scheme.Parts()[0].Weight(name)
			stored = append(stored, storedMatrix{scheme, weight, partKeys(scheme, weight, Param{})})
		}
	}
	return stored, nil
}

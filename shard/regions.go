package shard

import (
	"github.com/moeckpt/moeckpt/internal/region"
	"github.com/moeckpt/moeckpt/tensor"
)

// Regions cuts a box of v into the parts that follow from stored tensors by decoding and rounding alone.
// ok is false if some part needs more. other, which may be nil, answers for values from other packages.
//
// Values are told by their exact types, since one that embeds another may well read differently.
func Regions(v Value, box tensor.Box, other func(Value, tensor.Box) ([]region.Region, bool)) (regions []region.Region, ok bool) {
	switch v := v.(type) {
	case *Stored:
		for chunk := range v.within(box) {
			regions = append(regions, region.Region{Box: chunk.Box, Views: []tensor.View{chunk.View}})
		}
		return regions, true
	case *cast:
		regions, ok = Regions(v.Value, box, other)
		for i := range regions {
			ok = ok && regions[i].Cast == 0
			regions[i].Cast = v.dtype
		}
		return regions, ok
	case *decoded:
		return v.regions(box, other)
	}
	if other == nil {
		return nil, false
	}
	return other(v, box)
}

// regions gives one for each stored run of codes, if the other parts are not cut more finely.
func (d *decoded) regions(box tensor.Box, other func(Value, tensor.Box) ([]region.Region, bool)) ([]region.Region, bool) {
	parts := d.scheme.Parts()
	group, cells := parts[0].Tile[1], parts[0].Cells[1]
	regions, ok := Regions(d.parts[0], parts[0].Box(box, d.shape), other)
	if !ok || box.Start[1]%group != 0 || box.Size[1]%group != 0 {
		return nil, false
	}
	for i, codes := range regions {
		if codes.Form != (region.Form{}) || codes.Box.Start[1]%cells != 0 || codes.Box.Size[1]%cells != 0 {
			return nil, false
		}
		own := &regions[i]
		own.Box = codes.Box.With(1, codes.Box.Start[1]/cells*group, codes.Box.Size[1]/cells*group)
		own.Scheme, own.At = d.scheme, [2]int(own.Box.Start)
		for n := 1; n < len(parts); n++ {
			found, ok := Regions(d.parts[n], parts[n].Box(own.Box, d.shape), other)
			if !ok || len(found) != 1 || found[0].Form != (region.Form{}) {
				return nil, false
			}
			own.Views = append(own.Views, found[0].Views[0])
		}
	}
	return regions, true
}

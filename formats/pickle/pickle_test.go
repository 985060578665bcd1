package pickle

import (
	"bytes"
	"fmt"
	"math"
	"math/big"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"
)

// sample returns the pickle that testdata/make.py wrote.
func sample(protocol int) []byte {
	return must.Get(os.ReadFile(fmt.Sprintf("testdata/protocol%d.pkl", protocol)))
}

func list(items ...any) *List { return &List{items} }

func checkSample(t *testing.T, root any) {
	t.Helper()
	long := make([]any, 1001)
	for i := range long {
		long[i] = i
	}
	one := big.NewInt(1)
	for key, want := range map[string]any{
		"scalars": list(nil, true, false, -1.5, "größe", ""),
		"ints":    list(0, 255, 256, 65536, -1, 1<<31, -1<<31-1, math.MaxInt64, math.MinInt64),
		"big":     list(new(big.Int).Lsh(one, 63), new(big.Int).Lsh(big.NewInt(-1), 70)),
		"tuples":  Tuple{Tuple{}, Tuple{1}, Tuple{1, 2}, Tuple{1, 2, 3}, Tuple{1, 2, 3, 4}},
		"long":    list(long...),
		"keys":    &Dict{[]Entry{{1, "int"}, {Tuple{2, 3}, "tuple"}}},
		"ordered": &Object{Class: orderedDict, Args: Tuple{}, Dict: &Dict{[]Entry{{"b", 1}, {"a", 2}}}},
		"args": &Object{Class: Global{"argparse", "Namespace"}, Args: Tuple{}, New: true, State: &Dict{[]Entry{
			{"num_layers", 4}, {"exit_signal", &Object{Class: Global{"signal", "Signals"}, Args: Tuple{15}}},
		}}},
	} {
		if got, _ := Get[any](root, key); !reflect.DeepEqual(got, want) {
			t.Errorf("%s is %#v, want %#v", key, got, want)
		}
	}
	if x, _ := Get[int](root, "default", "x"); x != 1 {
		t.Errorf("the defaultdict's x is %d, want 1", x)
	}
	if loop, _ := Get[*List](root, "loop"); loop.Items[0] != loop {
		t.Error("the list does not contain itself")
	}
	if shared, _ := Get[*List](root, "shared"); shared.Items[0] != shared.Items[1] {
		t.Error("the shared dict became two")
	}
}

func TestEveryProtocolIsReadAndWrittenBack(t *testing.T) {
	for protocol := 2; protocol <= 5; protocol++ {
		root := must.Get(Decode(sample(protocol)))
		checkSample(t, root)
		checkSample(t, must.Get(Decode(must.Get(Encode(root)))))
	}
}

// The bytes wanted here were loaded with Python's pickle.
func TestEncodeSpellsNewerValuesInProtocol2(t *testing.T) {
	for _, c := range []struct{ from, want string }{
		{"C\x02\x00\xff", "c_codecs\nencode\nq\x00X\x03\x00\x00\x00\x00\xc3\xbfX\x06\x00\x00\x00latin1\x86R"},
		{"\x8f(K\x01\x90", "cbuiltins\nset\nq\x00]q\x01(K\x01e\x85Rq\x02"},
		{"\x8c\x02os\x8c\x08path.sep\x93", "cbuiltins\ngetattr\nq\x00cos\npath\nq\x01X\x03\x00\x00\x00sep\x86R"},
		{"cbuiltins\nint\n)}\x92", "ccopyreg\n__newobj_ex__\nq\x00cbuiltins\nint\nq\x01)}q\x02\x87Rq\x03"},
	} {
		got := must.Get(Encode(must.Get(Decode([]byte("\x80\x04" + c.from + ".")))))
		if want := "\x80\x02" + c.want + "."; string(got) != want {
			t.Errorf("%q became %q, want %q", c.from, got, want)
		}
	}
}

func TestGoSlicesAreWrittenAsLists(t *testing.T) {
	got := must.Get(Decode(must.Get(Encode([]any{[]int{1}, []string{"a"}, int64(2)}))))
	if want := list(list(1), list("a"), 2); !reflect.DeepEqual(got, want) {
		t.Errorf("got %#v", got)
	}
}

func TestEncodeRefuses(t *testing.T) {
	loop := Tuple{nil}
	loop[0] = loop
	for want, value := range map[string]any{
		"cannot pickle a float32": float32(1),
		"cannot pickle the name":  Global{"os", "system\n"},
		"over 255 bytes":          new(big.Int).Lsh(big.NewInt(1), 2040),
		"10000 levels":            loop,
	} {
		_, err := Encode(value)
		must.Fail(t, err, want)
	}
}

func TestDictAndGetters(t *testing.T) {
	original := &Dict{[]Entry{{Tuple{1}, "unhashable in Go"}, {"a", 1}, {"b", nil}}}
	d := original.Clone()
	d.Set("a", Tuple{2, 3})
	d.Set("c", 4)
	d.Delete("b")
	if a, _ := original.Get("a"); a != 1 || len(d.Entries) != 3 {
		t.Errorf("the original is %v and its clone %v", original, d)
	}
	root := OrderedDict(&Dict{[]Entry{{"args", Namespace(d)}}})
	a, _ := Get[any](root, "args", "a")
	if ints, ok := AsInts(a); !ok || !slices.Equal(ints, []int{2, 3}) {
		t.Errorf("a is %v", a)
	}
	c, _ := Get[any](root, "args", "c")
	if f, ok := AsFloat(c); !ok || f != 4 {
		t.Errorf("c is %v", c)
	}
	for _, keys := range [][]string{{"args", "b"}, {"args", "a"}, {"args", "c", "deeper"}} {
		if n, ok := Get[int](root, keys...); ok {
			t.Errorf("%v leads to the int %d", keys, n)
		}
	}
}

var badPickles = map[string]string{
	"not a pickle":               "(lp0\n.",
	"at byte 3: cut short; copy": "\x80\x02N",
	"at byte 2: cut short":       "\x80\x04\x8d\xff\xff\xff\xff\xff\xff\xff\xff.",
	"lacks its values":           "\x80\x02Nt.",
	"was never stored":           "\x80\x02h\x00.",
	"out of order":               "\x80\x02Nr\xff\xff\xff\xff.",
	"0x97 is not supported":      "\x80\x05\x97.",
	"cannot take them":           "\x80\x02)Na.",
	"must be strings":            "\x80\x04NN\x93.",
	"must be a tuple":            "\x80\x02NNR.",
	"is no object":               "\x80\x02N}b.",
	`the key "a" twice`:          "\x80\x04}(\x8c\x01aN\x8c\x01aNu.",
	"over 200 deep":              "\x80\x02N" + strings.Repeat("\x85", 300) + ".",
	"unfolds to over":            "\x80\x02N" + strings.Repeat("2\x86", 64) + ".",
}

func TestDecodeRefuses(t *testing.T) {
	for want, data := range badPickles {
		_, err := Decode([]byte(data))
		must.Fail(t, err, want)
	}
	_, err := Decode([]byte("\x80\x02" + strings.Repeat("(", 5<<20)))
	must.Fail(t, err, "too many values")
}

// FuzzDecode checks that what is read can be written, and that writing it is stable.
func FuzzDecode(f *testing.F) {
	for protocol := 2; protocol <= 5; protocol++ {
		f.Add(sample(protocol))
	}
	for _, data := range badPickles {
		f.Add([]byte(data))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		value, err := Decode(data)
		if err != nil {
			return
		}
		first, err := Encode(value)
		if err != nil {
			// Shared tuples and strings are written out each time, which can pass the size limit.
			if !strings.Contains(err.Error(), "cannot pickle a value of over") {
				must.Fail(t, err, "cannot pickle the name")
			}
			return
		}
		if second := must.Get(Encode(value)); !bytes.Equal(first, second) {
			t.Errorf("one value gave %q and %q", first, second)
		}
		// Spelling a newer value as a call can take it past a limit, but nothing else may go wrong.
		if _, err := Decode(first); err != nil {
			must.Fail(t, err, "limit")
		}
	})
}

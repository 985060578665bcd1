package kernels

import (
	"hash/crc32"
	"math/rand/v2"
	"testing"
)

func TestUpdateCRC32(t *testing.T) {
	source := rand.NewChaCha8([32]byte{})
	data, r := make([]byte, 10_000), rand.New(source)
	_, _ = source.Read(data)
	for range 2000 {
		part, start := data[r.IntN(100):100+r.IntN(len(data)-100)], r.Uint32()
		if got, want := UpdateCRC32(start, part), crc32.Update(start, crc32.IEEETable, part); got != want {
			t.Fatalf("%d bytes from %08x: got %08x, want %08x", len(part), start, got, want)
		}
	}
}

func BenchmarkCRC32(b *testing.B) {
	data := make([]byte, 512<<10)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	for name, sum := range map[string]func([]byte) uint32{
		"standard": crc32.ChecksumIEEE,
		"ours":     func(data []byte) uint32 { return UpdateCRC32(0, data) },
	} {
		b.Run(name, func(b *testing.B) {
			b.SetBytes(int64(len(data)))
			for b.Loop() {
				sum(data)
			}
		})
	}
}

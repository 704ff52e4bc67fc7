// c plus 64 products of E2M1 codes, with an E4M3 scale on each 16 of each operand, summed as the blackwell-fp4 unit
// does. Combinational. Lane i is bits [4*i +: 4]. Define a BUG_ macro to plant that bug.

// One block: |value| = magnitude * 2^(exponent - 135).
module nvfp4_term (
    input  wire [63:0] a,
    input  wire [63:0] b,
    input  wire [ 6:0] a_scale,
    input  wire [ 6:0] b_scale,
    output wire        negative,
    output wire [19:0] magnitude,
    output wire [ 7:0] exponent,   // biased as in float32; 0 if the term takes no part in the alignment
    output wire        nan
);
    // Twice the magnitude of a code: 0, 1, 2, 3, 4, 6, 8 or 12.
    function [3:0] doubled(input [2:0] code);
        doubled = code[2:1] == 2'd0 ? {3'b0, code[0]} : {3'b1, code[0]} << (code[2:1] - 2'd1);
    endfunction

    function [3:0] significand(input [6:0] scale);
        significand = {|scale[6:3], scale[2:0]};
    endfunction

    function [7:0] field(input [6:0] scale);
        field = |scale[6:3] ? {4'b0, scale[6:3]} : 8'd1;
    endfunction

    reg [12:0] sum;
    reg [ 7:0] product;
    reg [ 3:0] left, right;
    reg        any_product;
    integer    lane;
    always @* begin
        sum = 13'd0;
        any_product = 1'b0;
        for (lane = 0; lane < 16; lane = lane + 1) begin
            left = a[4*lane+:4];
`ifdef BUG_NIBBLES_SWAPPED
            right = b[4*(lane^1)+:4];
`else
            right = b[4*lane+:4];
`endif
            product = doubled(left[2:0]) * doubled(right[2:0]);
            sum = left[3] ^ right[3] ? sum - product : sum + product;
            any_product = any_product | (|product);
        end
    end

    wire [11:0] size = sum[12] ? -sum[11:0] : sum[11:0];
    assign negative = sum[12];
    assign magnitude = size * significand(a_scale) * significand(b_scale);
    // Only the scales set the exponent, however large or small the sum is.
    assign exponent = any_product && |a_scale && |b_scale ? field(a_scale) + field(b_scale) + 8'd113 : 8'd0;
    assign nan = &a_scale || &b_scale;
endmodule

module nvfp4_dot (
    input  wire [255:0] a,
    input  wire [255:0] b,
    input  wire [ 31:0] a_scales,
    input  wire [ 31:0] b_scales,
    input  wire [ 31:0] c,
    output reg  [ 31:0] out
);
    // Bits kept below the largest exponent. The rest of each term is cut off.
`ifdef BUG_NARROW_ALIGNMENT
    localparam KEPT = 24;
`else
    localparam KEPT = 35;
`endif
    localparam WIDTH = KEPT + 16;

    wire [ 3:0] negative, nan;
    wire [79:0] magnitudes;
    wire [31:0] exponents;
    genvar block;
    generate
        for (block = 0; block < 4; block = block + 1) begin : terms
            nvfp4_term term (
                a[64*block+:64], b[64*block+:64], a_scales[8*block+:7], b_scales[8*block+:7],
                negative[block], magnitudes[20*block+:20], exponents[8*block+:8], nan[block]
            );
        end
    endgenerate

    wire [ 7:0] c_exponent = |c[30:23] ? c[30:23] : 8'd1;
    wire [23:0] c_significand = {|c[30:23], c[22:0]};

    reg [      7:0] top, lead;
    reg [WIDTH-1:0] aligned, total, size;
    integer         i;
    always @* begin
        top = c_exponent;
        for (i = 0; i < 4; i = i + 1) if (exponents[8*i+:8] > top) top = exponents[8*i+:8];

        aligned = (c_significand << (KEPT - 23)) >> (top - c_exponent);
        total = c[31] ? -aligned : aligned;
        for (i = 0; i < 4; i = i + 1) begin
            aligned = (magnitudes[20*i+:20] << (KEPT - 8)) >> (top - exponents[8*i+:8]);
            total = negative[i] ? total - aligned : total + aligned;
        end

        size = total[WIDTH-1] ? -total : total;
        lead = 8'd0;
        for (i = 0; i < WIDTH; i = i + 1) if (size[i]) lead = i[7:0];
        size = size << (WIDTH - 1 - lead);

        // A live term is at least 2^-18, so only c alone can give a subnormal; cutting never overflows.
        if (|nan) out = 32'h7fffffff;
        else if (~|total) out = 32'd0;
        else if (&c[30:23] || ~|exponents) out = c;
        else out = {total[WIDTH-1], top + lead - KEPT[7:0], size[WIDTH-2-:23]};
    end
endmodule
